"""The order in which a strided copy visits its elements."""

from __future__ import annotations

from typing import NamedTuple

from engine_io.types.sizes import Shape


class Axis(NamedTuple):
    """An axis that two views share, with each one's stride in bytes."""

    extent: int
    dst: int
    src: int


def simplify(shape: Shape, dst_strides: Shape, src_strides: Shape, itemsize: int) -> tuple[int, list[Axis]]:
    """A copy in its fewest terms: the bytes of a run that is contiguous on both sides, and the axes that repeat it,
    the target's fastest first."""
    given = zip(shape, dst_strides, src_strides, strict=True)
    moving = [Axis(extent, dst * itemsize, src * itemsize) for extent, dst, src in given if extent > 1]
    merged = [Axis(itemsize, 1, 1)]
    for axis in sorted(moving, key=lambda axis: abs(axis.dst)):
        extent, dst, src = merged[-1]
        if (axis.dst, axis.src) == (extent * dst, extent * src):
            merged[-1] = Axis(extent * axis.extent, dst, src)
        else:
            merged.append(axis)
    return merged[0].extent, merged[1:]
