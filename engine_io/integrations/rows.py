"""Running several requests as one, for a model whose rows are independent."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from engine_io.errors import EngineIOError
from engine_io.ops.collate import collate, split
from engine_io.tensor.map import TensorMap

Feed = Mapping[str, Any]


def rows_of(feed: Feed) -> int:
    """The length of the first axis, if every input has that one; otherwise 0."""
    lengths = {value.shape[0] if value.shape else 0 for value in feed.values()}
    return lengths.pop() if len(lengths) == 1 else 0


def likeness(feed: Feed) -> Hashable:
    """Equal for feeds that differ only in their rows, and so can be joined with nothing padded or converted."""
    return frozenset((name, value.dtype, value.shape[1:]) for name, value in feed.items())


def run_joined(run: Callable[[TensorMap], TensorMap], feeds: Sequence[Feed]) -> list[TensorMap]:
    """The answer to each of `feeds`, which are alike, from one run.

    There are none if that run fails, or gives another number of rows. The caller then runs each feed alone, so that
    only one at fault fails.
    """
    try:
        return split(run(collate(feeds)), [rows_of(feed) for feed in feeds])
    except EngineIOError:
        return []
