"""Finding out that two tensors which differ hold the same values in another order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, permutations
from math import prod

import numpy as np

from engine_io.debug.chunks import chunks, values_at
from engine_io.debug.closeness import Tolerance, all_close
from engine_io.errors import ShapeError
from engine_io.ops.relayout import relayout
from engine_io.tensor.tensor import Tensor
from engine_io.types.layout import NCHW, Layout
from engine_io.types.sizes import Shape

_MOST_AXES = 5  # longer than 1. Each order of them is tried.
_MOST_CHECKS = 8  # of whole tensors: where nearly all values are equal, every order passes the spot check
_MOST_RELAID_BYTES = 64 * 2**20  # trying a padded layout takes a copy

_KNOWN = {
    (0, 2, 3, 1): " (NCHW to NHWC)",
    (0, 3, 1, 2): " (NHWC to NCHW)",
    (0, 2, 3, 4, 1): " (NCDHW to NDHWC)",
    (0, 4, 1, 2, 3): " (NDHWC to NCDHW)",
}

Candidate = tuple[str, Tensor, Tensor]
"""What to say, if the two tensors have the same values in row-major order."""


def rearrangement(a: Tensor, b: Tensor, tolerance: Tolerance, differing: int = 0) -> str | None:
    """A sentence that says how `a` and `b` are one another rearranged, if they are. Both came from `logical_view`.

    `differing` is a place, in row-major order, where they are known to differ.
    """
    if a.dtype.packed or b.dtype.packed or not (a.size and b.size):
        return None

    def passes_spot_check(found: Tensor, guess: Tensor) -> bool:
        spots = np.append(np.arange(1, 33) * 2654435761 % found.size, differing % found.size).tolist()
        return all_close([values_at(found, spots)], [values_at(guess, spots)], tolerance)

    candidates = chain(
        _transpositions(a, b), _paddings("a", a, "b", b, tolerance), _paddings("b", b, "a", a, tolerance)
    )
    likely = (candidate for candidate in candidates if passes_spot_check(*candidate[1:]))
    for sentence, found, guess in islice(likely, _MOST_CHECKS):
        with suppress(ShapeError):  # a strided tensor has no view in the other shape
            if all_close(chunks(found.reshape(guess.shape)), chunks(guess), tolerance):
                return sentence
    return None


def _transpositions(a: Tensor, b: Tensor) -> Iterator[Candidate]:
    if a.size != b.size:
        return
    if a.shape != b.shape:
        yield "the values are the same, in another shape", a, b
    misread = []
    for name, found, other, source in [("a", a, "b", b), ("b", b, "a", a)]:
        for axes in _orders(source.shape):
            call, guess = f"{other}.transpose{axes}{_KNOWN.get(axes, '')}", source.transpose(axes)
            if guess.shape == found.shape:
                yield f"{name} is {call}", found, guess
            else:
                misread.append((f"{name} holds the memory of {call}, under shape {found.shape}", found, guess))
    yield from misread


def _paddings(name: str, found: Tensor, other: str, source: Tensor, tolerance: Tolerance) -> Iterator[Candidate]:
    for layout in Layout:
        if layout.padded and found.nbytes <= _MOST_RELAID_BYTES and _size_in(layout, source) == found.size:
            # Before any copy is made: memory in such a layout starts with the first channels of the first pixel.
            channels, *spatial = source.shape[layout.channel_axis(source.ndim) :]
            lanes = range(min(channels, layout.multiple))
            if all_close([values_at(found, lanes)], [values_at(source, [n * prod(spatial) for n in lanes])], tolerance):
                yield f"{name} is {other} in layout {layout}", found, relayout(source.with_layout(NCHW), layout)


def _orders(shape: Shape) -> Iterator[Shape]:
    """Each order of the axes that changes the order of the values. A batch axis of 1 stays first."""
    if len(shape) > _MOST_AXES + shape.count(1):
        return
    free = [axis for axis, extent in enumerate(shape) if extent != 1 or (axis and len(shape) <= _MOST_AXES)]
    for order in permutations(free):
        moved = dict(zip(free, order, strict=True))
        long = [axis for axis in order if shape[axis] != 1]
        if long != sorted(long):
            yield tuple(moved.get(axis, axis) for axis in range(len(shape)))


def _size_in(layout: Layout, tensor: Tensor) -> int | None:
    try:
        return prod(layout.memory_shape(tensor.shape, tensor.dtype))
    except ShapeError:
        return None
