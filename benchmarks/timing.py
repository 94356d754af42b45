"""What a benchmark reports, and how two callables are timed against each other."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from timeit import Timer


@dataclass(frozen=True)
class Row:
    """One piece of work, done by us and by a peer in the same run. Lower figures are better, so a rate is given as
    seconds an item. `goal` is the highest ratio of `ours` to `theirs` that meets the target."""

    work: str
    peer: str
    ours: float
    theirs: float
    goal: float | None = None
    unit: str = "s"


def race(*rivals: Callable[[], object], seconds: float = 1.0) -> list[float]:
    """The median seconds a call of each rival, over rounds that take turns, so that all meet the same noise."""
    timers = [Timer(rival, setup="import gc; gc.enable()") for rival in rivals]
    calls = []
    for timer in timers:
        timer.timeit(3)
        calls.append(max(1, int(0.005 / timer.timeit(1))))
    rounds: list[list[float]] = [[] for _ in rivals]
    deadline = time.perf_counter() + seconds
    while len(rounds[0]) < 5 or time.perf_counter() < deadline:
        for timer, count, times in zip(timers, calls, rounds, strict=True):
            times.append(timer.timeit(count) / count)
    return [statistics.median(times) for times in rounds]


def versus(
    work: str,
    peer: str,
    ours: Callable[[], object],
    theirs: Callable[[], object],
    goal: float | None = None,
    seconds: float = 1.0,
) -> Row:
    """Race `ours` against `theirs`."""
    mine, other = race(ours, theirs, seconds=seconds)
    return Row(work, peer, mine, other, goal)
