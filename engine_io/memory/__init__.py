"""Buffers, pools, streams and events for the host and for CUDA. cuda-python is imported here alone, on first use."""
