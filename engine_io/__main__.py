"""`python -m engine_io` is `engine-io`."""

from engine_io.cli.main import main

main()
