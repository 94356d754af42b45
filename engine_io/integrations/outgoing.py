"""Tensors for clients, who know nothing of layouts or of the narrowest types."""

from __future__ import annotations

from typing import Any

from engine_io.errors import DTypeError, ShapeError
from engine_io.ops.values import readable
from engine_io.tensor.tensor import Tensor


def sendable(value: Any) -> Tensor:
    """`value` as a Tensor, if the inference protocol can say what it is."""
    tensor = readable(value)
    if tensor.dtype.protocol is None:
        raise DTypeError(f"the inference protocol has no type for {tensor.dtype}; convert it with engine_io.cast")
    if tensor.layout and tensor.layout.padded:
        raise ShapeError(f'it is padded in layout {tensor.layout}; convert it with engine_io.relayout(tensor, "NCHW")')
    return tensor
