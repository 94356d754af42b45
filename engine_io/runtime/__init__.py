"""The backend protocol and the one binder."""
