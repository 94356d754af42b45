"""Reading a tensor's values a piece at a time, so that a mapped file of any size takes little memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from engine_io.memory.address import Array
from engine_io.ops.cast import cast
from engine_io.ops.copy import clone, on_host
from engine_io.ops.relayout import relayout
from engine_io.ops.values import values_of
from engine_io.tensor.tensor import Tensor
from engine_io.types.dtype import DType
from engine_io.types.layout import NCHW
from engine_io.types.sizes import Shape, align

CHUNK = 2**15
"""Elements. A few arrays of this many doubles stay in the CPU's cache, and NumPy's cost a call is lost among them."""


def logical_view(tensor: Tensor) -> Tensor:
    """`tensor` as the functions below take it: in host memory, in its logical shape, with no work pending on it."""
    tensor = on_host(clone(tensor) if tensor.dtype.packed and not tensor.contiguous else tensor)
    layout, logical = tensor.layout or NCHW, tensor.logical_shape
    if layout is NCHW:
        return tensor
    if tensor.dtype.packed:
        tensor = cast(tensor, DType.FP16 if tensor.dtype is DType.FP4 else DType.INT8)
    if layout.order == "blocked":
        return relayout(tensor, NCHW)  # the others need no copy
    axes = list(range(tensor.ndim))
    if layout.order == "last":
        axes.insert(layout.channel_axis(tensor.ndim), axes.pop())
    return tensor.with_layout(None).transpose(axes)[tuple(map(slice, logical))]


def chunks(tensor: Tensor, most: int = CHUNK) -> Iterator[Array]:
    """The values in row-major order, in flat arrays of at most `most` elements and of types that NumPy is quick with.

    Tensors of one shape are cut alike, and a row of `most` elements or fewer is never cut.
    """
    array, start = None if tensor.dtype.packed else tensor.numpy(), 0
    for key, count in _blocks(tensor.shape, most):
        yield _widened(_unpacked(tensor, start, count) if array is None else array[key].reshape(-1), tensor.dtype)
        start += count


def values_at(tensor: Tensor, positions: Sequence[int]) -> Array:
    """The values at some places in row-major order."""
    if tensor.dtype.packed:
        found = np.array([_unpacked(tensor, at, 1)[0] for at in positions], tensor.dtype.numpy)
    else:
        found = tensor.numpy().flat[np.array(positions, np.intp)]
    return _widened(found, tensor.dtype)


def index_of(position: int, shape: Shape) -> Shape:
    """The index of a place in row-major order."""
    index: Shape = ()
    for extent in reversed(shape):
        position, at = divmod(position, extent)
        index = (at, *index)
    return index


def _blocks(shape: Shape, most: int) -> Iterator[tuple[tuple[Any, ...], int]]:
    """Keys that cut `shape` into blocks, and the elements in each."""
    size = prod(shape)
    if size <= most:
        yield from [((...,), size)] if size else []
        return
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= most)
    inner = prod(shape[axis + 1 :])
    step = most // inner
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step)), min(step, shape[axis] - start) * inner


def _unpacked(tensor: Tensor, start: int, count: int) -> Array:
    low, high = start - start % 2, min(align(start + count, 2), tensor.size)  # a window holds whole bytes
    return values_of(tensor.slice((high - low,), low))[start - low :][:count]


def _widened(values: Array, dtype: DType) -> Array:
    if dtype is DType.BYTES:
        return values.view(np.uint8)
    if dtype.kind == "float":
        return values.astype(np.float32) if dtype.bits < 32 else values
    return values.astype(np.int8) if dtype.packed else values
