"""The copy between two strided views, which serves fills and layout changes too: on the host, and as a kernel."""
