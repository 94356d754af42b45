"""Shapes, strides and byte sizes. Sizes are counted in bits and then rounded up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from numbers import Integral
from operator import index
from typing import Any

from engine_io.errors import LimitError, ShapeError, quoted
from engine_io.limits import MAX_BYTES, MAX_RANK

Shape = tuple[int, ...]
ShapeLike = Sequence[int] | int


def integers(values: Any, what: str) -> Shape:
    """One whole number, or a sequence of them, as a tuple of plain ints."""
    try:
        return tuple(map(index, values)) if _is_sequence(values) else (index(values),)
    except TypeError:
        raise ShapeError(f"{what} must be whole numbers, got {quoted(values)}") from None


def _is_sequence(values: Any) -> bool:
    return hasattr(values, "__iter__") and getattr(values, "ndim", 1) > 0


def cacheable(values: tuple[Any, ...], what: str) -> Shape:
    """`integers`, for the arguments of a cached function. A scalar tensor hashes alike whatever value it has by now,
    so it gets the TypeError of a key that cannot be hashed."""
    if not all(type(value) is int or isinstance(value, Integral) for value in values):
        raise TypeError
    return integers(values, what)


@lru_cache(maxsize=4096, typed=True)  # typed, or 24.0 would find the entry for 24
def measure_extents(*extents: Any) -> tuple[Shape, Shape, int]:
    """`measure`, of extents given one by one."""
    shape = cacheable(extents, "a shape")
    check_rank(len(shape))
    if any(extent < 0 for extent in shape):
        raise ShapeError(f"shape {shape} has an unresolved dimension, so it has no size; give every extent")
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent or 1
    if step > MAX_BYTES:
        raise LimitError(f"shape {quoted(shape)} overflows: it spans more than 2**63 - 1 elements")
    return shape, tuple(reversed(strides)), 0 if 0 in shape else step


def measure(shape: Any) -> tuple[Shape, Shape, int]:
    """A checked shape of plain ints, its dense strides in elements, and its element count."""
    try:
        return measure_extents(*shape)
    except TypeError:
        if isinstance(shape, Iterator):  # which is used up
            raise ShapeError("a shape must be a tuple or a list of whole numbers, got an iterator") from None
        return measure_extents(*integers(shape, "a shape"))


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise LimitError(f"a tensor has at most {MAX_RANK} axes, got {rank}")


def byte_size(count: int, bits: int) -> int:
    """The bytes that hold `count` values of `bits` each."""
    if type(count) is not int:
        (count,) = integers((count,), "counts")
    if count < 0:
        raise ShapeError(f"a count of {count} is unresolved, so it has no size")
    nbytes = (count * bits + 7) >> 3
    if nbytes > MAX_BYTES:
        raise LimitError(f"{quoted(count)} elements of {bits} bits overflow: they take more than 2**63 - 1 bytes")
    return nbytes


def align(offset: int, alignment: int) -> int:
    """`offset`, rounded up to a multiple of `alignment`."""
    return -(-offset // alignment) * alignment


@lru_cache(maxsize=4096)
def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether the elements follow one another in row-major order. An axis of one element may have any stride."""
    _, dense, size = measure(shape)
    return strides == dense or not size or all(n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True))


@lru_cache(maxsize=4096)
def reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """The lowest element offset that a view touches, and the highest plus one. An empty view gives (0, 0)."""
    low, high = 0, 1
    for extent, stride in zip(shape, strides, strict=True):
        if not extent:
            return 0, 0
        if stride < 0:
            low += (extent - 1) * stride
        else:
            high += (extent - 1) * stride
    return low, high


def runs(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """A view as the fewest (extent, stride) axes that visit the same elements in the same order."""
    merged: list[tuple[int, int]] = []
    for extent, stride in zip(shape, strides, strict=True):
        if merged and merged[-1][1] == extent * stride:
            merged[-1] = (merged[-1][0] * extent, stride)
        elif extent != 1:
            merged.append((extent, stride))
    return merged


def restride(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """The strides that show a non-empty view under the `target` shape, or `None` if only a copy could."""
    pending = runs(shape, strides)
    result, left, stride = [], 1, 1
    for extent in reversed(target):
        if left == 1 and pending:
            left, stride = pending.pop()
        if left % extent:
            return None
        result.append(stride)
        left, stride = left // extent, stride * extent
    return tuple(reversed(result))
