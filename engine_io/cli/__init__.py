"""The `engine-io` command line. One file a command: it parses, calls and prints."""
