"""Which tokens each row of the cache holds, and which row a new prompt should take. Knows no tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import compress, count
from operator import ne
from typing import Any

WORTH_KEEPING = 64  # tokens; fewer than these cost about one step to compute again


class Slots:
    """`held[slot]` outlives its request, so that a later prompt can start from it."""

    def __init__(self, size: int, reuse: bool) -> None:
        self.held: list[list[int]] = [[] for _ in range(size)]
        self._reuse = reuse
        self._taken_at, self._salts = [0] * size, [""] * size
        self._clock = count(1)

    def take(self, prompt: list[int], salt: str, busy: Collection[int]) -> tuple[int, int]:
        """A free slot, which now counts as holding a prefix of `prompt`, and the slot where that prefix lies. Only
        what was held under the same `salt` is looked at."""
        start = prompt[:-1] if self._reuse else []  # the last token is always run, for its logits
        shared = [
            common_length(start, held) if own == salt else 0 for held, own in zip(self.held, self._salts, strict=True)
        ]

        def cost(slot: int) -> tuple[int, ...]:
            # Spare other chats' histories, the latest most of all; then keep the batch's span of rows short.
            loses_history = self._reuse and len(self.held[slot]) - shared[slot] > max(WORTH_KEEPING, shared[slot])
            continues = shared[slot] == max(shared) > WORTH_KEEPING
            span = max([slot, *busy]) - min([slot, *busy])
            return loses_history * self._taken_at[slot], not continues, span, len(self.held[slot]) - 2 * shared[slot]

        slot = min((slot for slot in range(len(shared)) if slot not in busy), key=cost)
        source = slot if shared[slot] == max(shared) else shared.index(max(shared))
        self.held[slot] = prompt[: shared[source]]
        self._taken_at[slot], self._salts[slot] = next(self._clock), salt
        return slot, source

    def close_gaps(self, busy: Collection[int]) -> Iterator[tuple[int, int]]:
        """Swap busy slots with free ones until the busy are one range, and yield each such pair."""
        if not busy or max(busy) - min(busy) < len(busy):
            return
        ranges = (range(low, low + len(busy)) for low in range(min(busy), max(busy) - len(busy) + 2))
        target = max(map(set, ranges), key=lambda slots: len(slots.intersection(busy)))
        for stray, gap in zip({*busy} - target, target - {*busy}, strict=True):
            columns: list[list[Any]] = [self.held, self._taken_at, self._salts]
            for column in columns:
                column[stray], column[gap] = column[gap], column[stray]
            yield stray, gap


def common_length(a: list[int], b: list[int]) -> int:
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))
