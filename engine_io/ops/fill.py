"""Tensors of one value."""

from __future__ import annotations

from typing import Any

import numpy as np

from engine_io.errors import ShapeError
from engine_io.ops.copy import clone, copy_all, writable
from engine_io.ops.create import resolve_type, uninitialised
from engine_io.ops.transfer import queued
from engine_io.ops.values import as_bytes, from_values, python_values
from engine_io.tensor.tensor import Tensor
from engine_io.types.dtype import DType
from engine_io.types.layout import Layout
from engine_io.types.location import GPU, Location
from engine_io.types.sizes import ShapeLike


def empty(
    shape: ShapeLike,
    dtype: Any = DType.FP32,
    location: Location | str | None = None,
    layout: Layout | str | None = None,
    device: int = 0,
) -> Tensor:
    """A new tensor of a logical shape, on the CPU unless told otherwise. Only its padding is initialised, to zeros.

    A `TensorType` in the place of `dtype` gives the location and the layout too.
    """
    dtype, location, layout = resolve_type(dtype, location, layout)
    tensor = uninitialised(shape, dtype, location, device, layout)
    if layout and layout.padded:
        fill(as_bytes(tensor), 0)
    return tensor


def full(
    shape: ShapeLike,
    value: Any,
    dtype: Any = DType.FP32,
    location: Location | str | None = None,
    layout: Layout | str | None = None,
    device: int = 0,
) -> Tensor:
    """`empty`, filled with `value`."""
    tensor = empty(shape, dtype, location, layout, device)
    fill(tensor, value)
    return tensor


def fill(target: Any, value: Any, stream: Any = None) -> None:
    """Set every element to a number, which a float type may round and any other must hold. Waits as `copy` does."""
    tensor = writable(target)
    number = python_values(value, tensor.dtype)
    if number.ndim:
        raise ShapeError(f"fill takes one number, got shape {number.shape}; copy an array with engine_io.copy")
    if not tensor.size:
        return
    element = from_values(number)
    if tensor.dtype.packed:
        tensor, element = as_bytes(tensor), as_bytes(from_values(np.full(2, number)))[0]
    pattern = set(as_bytes(element).numpy().tolist())
    if tensor.location is GPU and tensor.contiguous and len(pattern) == 1:
        with queued([tensor], stream) as work:
            work.stream.memset(tensor.ptr, pattern.pop(), tensor.nbytes)
        return
    if tensor.location is GPU:
        element = clone(element, GPU, tensor.device, stream)
    copy_all([(tensor, element.broadcast_to(tensor.shape))], stream)
