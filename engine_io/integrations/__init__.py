"""Engines inside other servers: Triton's Python backend and Ray Serve."""
