"""What allocates or moves data."""
