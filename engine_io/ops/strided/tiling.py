"""Cutting a strided copy into the tiles of the kernel in kernel.cu, whose constants and structs are mirrored here."""

from __future__ import annotations

import os
from functools import cache, lru_cache
from math import gcd, prod
from struct import Struct

from engine_io.ops.strided.walk import Axis, simplify
from engine_io.types.sizes import Shape

NAME = "strided_copy"
THREADS, WORD_BITS, TILE_BYTES, MOST_AXES = 256, 12, 16384, 33
WIDEST_WORD = 16
POINTERS, SIZES, STEP, AXIS = Struct("=QQ"), Struct("=II"), Struct("=qII"), Struct("=3qII")
"""The kernel's argument is the first two, `WORD_BITS` steps for each side, and `MOST_AXES` axes."""

_OUTSIDE = STEP.pack(0, 0, 1 << 16)  # a place that no tile holds


@cache
def source() -> str:
    with open(os.path.join(os.path.dirname(__file__), "kernel.cu"), encoding="utf-8") as file:
        return file.read()


@lru_cache(maxsize=1024)
def tile(shape: Shape, dst_strides: Shape, src_strides: Shape, itemsize: int, alignment: int) -> tuple[int, bytes]:
    """How many blocks a copy takes, and its argument after the pointers, both of which `alignment` divides."""
    run, axes = simplify(shape, dst_strides, src_strides, itemsize)
    word = gcd(alignment, run, *(axis.dst for axis in axes), *(axis.src for axis in axes))
    axes = _tiled_first([Axis(run // word, word, word), *axes] if run > word else axes)
    reading = sorted(range(3), key=lambda at: _source_pace(axes[at]))
    bits = _share_bits(axes, reading, min(WORD_BITS, (TILE_BYTES // word).bit_length() - 1))
    tiles = [-(-axis.extent >> spanned) for axis, spanned in zip(axes, bits, strict=True)]
    dst, src = [axis.dst // word for axis in axes], [axis.src // word for axis in axes]
    packed = b"".join(map(AXIS.pack, [axis.extent for axis in axes], dst, src, tiles, bits))
    steps = _steps([0, 1, 2], dst, bits) + _steps(reading, src, bits)
    return prod(tiles), SIZES.pack(word, len(axes)) + steps + packed.ljust(MOST_AXES * AXIS.size, b"\0")


def _steps(order: list[int], strides: list[int], bits: list[int]) -> bytes:
    """What each bit of a word's number stands for, when the tile's axes are counted through in `order`."""
    steps = []
    for at in order:
        for bit in range(bits[at]):
            slot = 1 << sum(bits[:at]) + bit
            spare = slot >> max(5, bits[0])  # one unused slot a row spreads a column over the memory's 32 banks
            steps.append(STEP.pack(strides[at] << bit, slot + spare, slot << at))
    return b"".join(steps) + _OUTSIDE * (WORD_BITS - len(steps))


def _source_pace(axis: Axis) -> float:
    return abs(axis.src) or float("inf")  # along a repeated axis there is nothing to read


def _tiled_first(axes: list[Axis]) -> list[Axis]:
    """At least three axes, of which the first three hold the fastest of each side, still in the target's order."""
    axes = axes + [Axis(1, 0, 0)] * (3 - len(axes))
    reading = sorted(range(len(axes)), key=lambda at: _source_pace(axes[at]))
    tiled = list(dict.fromkeys([0, reading[0], 1, reading[1], 2]))[:3]
    return [axes[at] for at in sorted(range(len(axes)), key=lambda at: at not in tiled)]


def _share_bits(axes: list[Axis], reading: list[int], budget: int) -> list[int]:
    """Double a tile `budget` times, by turns along the target's and the source's fastest axis that has more to give."""
    bits = [0] * len(axes)
    for turn in range(budget):
        for at in reading if turn % 2 else range(3):
            if 1 << bits[at] < axes[at].extent:
                bits[at] += 1
                break
    return bits
