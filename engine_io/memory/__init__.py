"""Buffers, pools, streams and events for the host and for CUDA. cuda-python is imported here alone, on first use."""

from engine_io.memory.pool import trim

__all__ = ["trim"]
