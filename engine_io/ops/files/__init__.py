"""Tensors in files. The suffix chooses the format, and no format runs code."""

from engine_io.ops.files.formats import load_raw, load_tensors, save_tensors

__all__ = ["load_raw", "load_tensors", "save_tensors"]
