"""The shape and stride arithmetic behind a Tensor's views."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from operator import index as as_index
from typing import TYPE_CHECKING, Any

from engine_io.errors import BoundsError, DTypeError, ShapeError, quoted
from engine_io.types.dtype import DType
from engine_io.types.layout import Layout
from engine_io.types.sizes import Shape, cacheable, check_rank, integers, measure, reach, runs

if TYPE_CHECKING:
    from engine_io.tensor.tensor import Tensor


def cut(key: slice, extent: int) -> tuple[int, int, int]:
    """The start, count and step of a slice of an axis."""
    try:
        start, stop, step = key.indices(extent)
    except (TypeError, ValueError) as error:
        raise ShapeError(f"cannot index with {key}: {error}") from None
    count = stop - start if step == 1 else -((start - stop) // step)
    return (start, count, step) if count > 0 else (0, 0, 1)


def indexed(whole: Shape, steps: Shape, parts: tuple[Any, ...]) -> tuple[Shape, Shape, int, bool]:
    """The shape, strides and element offset that a key's `parts` give, and whether each axis is still in its place."""
    shape, strides = list(whole), list(steps)
    offset = axis = 0  # `axis` counts in the result, which the parts so far have already changed
    same_axes, skipped = True, False
    try:
        for at, part in enumerate(parts):
            if type(part) is slice:
                start, shape[axis], step = cut(part, shape[axis])
                offset += start * strides[axis]
                strides[axis] *= step
                axis += 1
            elif part is None:
                shape.insert(axis, 1)
                strides.insert(axis, 0)
                check_rank(len(shape))
                axis, same_axes = axis + 1, False
            elif part is ... and not skipped:
                later = len([rest for rest in parts[at + 1 :] if rest is not None])
                axis, skipped = max(axis, len(shape) - later), True
            else:
                offset += _position(part, shape.pop(axis)) * strides.pop(axis)
                same_axes = False
    except BoundsError:
        raise
    except IndexError:
        raise BoundsError(f"too many indices for shape {whole}: {quoted(parts)}") from None
    return tuple(shape), tuple(strides), offset, same_axes


indexed_again = lru_cache(maxsize=4096)(indexed)
HASHED = frozenset({int, type(None), type(...)})
"""The types of the parts that `indexed_again` can look up."""


def _position(part: Any, extent: int) -> int:
    if type(part) is not int:
        if isinstance(part, bool) or getattr(part, "shape", None) or not hasattr(part, "__index__"):
            raise BoundsError(f"a view is indexed by integers, slices, None and one ..., got {quoted(part)}")
        part = as_index(part)
    if not -extent <= part < extent:
        raise BoundsError(f"index {part} is out of bounds for an axis of {extent}")
    return int(part % extent)


def layout_after(tensor: Tensor, shape: Shape, strides: Shape) -> tuple[Layout, Shape] | None:
    """A layout outlives slicing that leaves C, and any padded row, whole and in order."""
    assert tensor._declared
    layout, logical = tensor._declared
    if not shape:
        return tensor._declared
    at, last = layout.channel_axis(len(logical)), len(shape) - 1
    whole = {"first": [at], "last": [last], "blocked": [at, last]}[layout.order]
    if layout.pitch:
        whole.append(last - (layout.order == "last"))
    if any((shape[axis], strides[axis]) != (tensor.shape[axis], tensor.strides[axis]) for axis in whole):
        return None
    sliced = layout.logical_shape(shape, logical[at])
    return layout, (*sliced[:-1], logical[-1]) if layout.pitch else sliced


@lru_cache(maxsize=4096, typed=True)
def reshaped(shape: Shape, *extents: Any) -> tuple[Shape, Shape]:
    """`extents`, with one -1 worked out to hold as many elements as `shape`, and their dense strides."""
    target, size = cacheable(extents, "a shape"), prod(shape)
    if target.count(-1) == 1 and (known := -prod(target)) > 0:
        target = tuple(size // known if extent == -1 else extent for extent in target)
    if min(target, default=0) < 0 or prod(target) != size:
        raise ShapeError(f"cannot reshape {shape}, which has {size} elements, to {integers(extents, 'a shape')}")
    return measure(target)[:2]


@lru_cache(maxsize=4096, typed=True)
def permuted(shape: Shape, strides: Shape, *axes: Any) -> tuple[Shape, Shape, bool]:
    """The shape and strides that `transpose(*axes)` gives, and whether any axis moves."""
    rank = len(shape)
    order = [axis + rank if axis < 0 else axis for axis in cacheable(axes, "axes")] or list(reversed(range(rank)))
    if sorted(order) != list(range(rank)):
        raise ShapeError(f"axes {axes} are not an order of {rank} axes")
    return tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order), order != sorted(order)


def rescale(tensor: Tensor, dtype: DType) -> tuple[Shape, Shape]:
    """The shape and strides of the same bytes in a type of another width."""
    shape, strides, old, new = tensor.shape, tensor.strides, tensor.dtype.bits, dtype.bits
    problem = ""
    if not shape:
        problem = "a scalar has no axis to rescale"
    elif shape[-1] != 1 and strides[-1] != 1 and tensor.size:
        problem = "the last axis is not contiguous"
    elif shape[-1] * old % new:
        problem = f"the last axis does not hold a whole number of {dtype} values"
    elif tensor.size and any(n > 1 and stride * old % new for n, stride in zip(shape[:-1], strides[:-1], strict=True)):
        problem = f"the strides are not a whole number of {dtype} values"
    if problem:
        raise DTypeError(f"cannot view {tensor.dtype} of shape {shape} and strides {strides} as {dtype}: {problem}")
    return (*shape[:-1], shape[-1] * old // new), (*(stride * old // new for stride in strides[:-1]), 1)


def broadcast(tensor: Tensor, target: Shape) -> Shape:
    """The strides that repeat `tensor` to fill `target`."""
    added = len(target) - tensor.ndim
    if added < 0 or any(n not in (1, wanted) for n, wanted in zip(tensor.shape, target[added:], strict=True)):
        raise ShapeError(f"cannot broadcast shape {tensor.shape} to {target}")
    return (0,) * added + tuple(0 if n == 1 else stride for n, stride in zip(tensor.shape, tensor.strides, strict=True))


def check_packing(source: Tensor, shape: Shape, strides: Shape, offset: int = 0) -> None:
    """Refuse a view of 4-bit data that shares a byte with elements outside it: writing it would change them."""
    if not source.dtype.packed or 0 in shape:
        return
    *outer, (length, step) = runs(shape, strides) or [(1, 1)]
    ends_with_source = not outer and offset + length == reach(source.shape, source.strides)[1]
    if offset % 2 or step != 1 or any(stride % 2 for _, stride in outer) or (length % 2 and not ends_with_source):
        raise ShapeError(
            f"a view of shape {shape} and strides {strides} at offset {offset} would cut through a byte of "
            f"{source.dtype} data, which packs two values in each; unpack it with engine_io.cast(tensor, dtype)"
        )
