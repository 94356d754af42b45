"""Statistics and comparison, against Polygraphy's on the same arrays.

For statistics, Polygraphy's `str_output_stats` and `str_histogram` are held against our `statistics`. For comparison,
its `SimpleCompareFunc`, with its log silenced, is held against `compare`, on values that differ by noise. The two do
not report the same figures: Polygraphy also gives medians and quantiles, and we also give counts of NaN,
Inf and zero, cosine similarity and top-1 agreement.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from polygraphy.comparator import IterationResult, SimpleCompareFunc, util
from polygraphy.logger import G_LOGGER

import engine_io as eio
from benchmarks.timing import Row, versus
from engine_io.debug.statistics import statistics

CASES = [
    ((8, 10), "float32"),
    ((4, 128, 384), "float32"),
    ((4, 128, 384), "float16"),
    ((4, 128, 384), "int64"),
    ((2, 64, 32000), "float32"),
]


def case(shape: tuple[int, ...], dtype: str) -> Iterator[Row]:
    random = np.random.default_rng(0)
    b = (random.standard_normal(shape) * 100).astype(dtype)
    a = (b + random.standard_normal(shape) * 0.2).astype(dtype)
    peer = SimpleCompareFunc(rtol=1e-3, atol=1e-5)

    def their_statistics() -> object:
        return util.str_output_stats(a), util.str_histogram(a)

    def their_comparison() -> object:
        return peer(IterationResult({"y": a}), IterationResult({"y": b}))

    what = f"{eio.DType.of(dtype)} {shape}"
    yield versus(f"statistics, {what}", "Polygraphy", lambda: statistics(a), their_statistics, 0.5)
    yield versus(f"compare, {what}", "Polygraphy", lambda: eio.compare({"y": a}, {"y": b}), their_comparison, 0.5)


def rows() -> Iterator[Row]:
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):
        for shape, dtype in CASES:
            yield from case(shape, dtype)
