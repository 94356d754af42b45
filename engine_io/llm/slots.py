"""Which tokens each row of the cache holds, and which row a new prompt should take. Knows no tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import compress, count
from operator import ne

WORTH_KEEPING = 64  # tokens; fewer than these cost about one step to compute again


class Slots:
    """`held[slot]` outlives its request, so that a later prompt can start from it."""

    def __init__(self, size: int, reuse: bool) -> None:
        self.held: list[list[int]] = [[] for _ in range(size)]
        self._reuse = reuse
        self._taken_at = [0] * size
        self._clock = count(1)

    def take(self, prompt: list[int], busy: Collection[int]) -> tuple[int, int]:
        """A free slot, which now counts as holding a prefix of `prompt`, and the slot where that prefix lies."""
        start = prompt[:-1] if self._reuse else []  # the last token is always run, for its logits
        shared = [common_length(start, held) for held in self.held]

        def cost(slot: int) -> tuple[int, ...]:
            # Spare other chats' histories, the latest most of all; then keep the batch's span of rows short.
            loses_history = self._reuse and len(self.held[slot]) - shared[slot] > max(WORTH_KEEPING, shared[slot])
            continues = shared[slot] == max(shared) > WORTH_KEEPING
            span = max([slot, *busy]) - min([slot, *busy])
            return loses_history * self._taken_at[slot], not continues, span, len(self.held[slot]) - 2 * shared[slot]

        slot = min((slot for slot in range(len(shared)) if slot not in busy), key=cost)
        source = slot if shared[slot] == max(shared) else shared.index(max(shared))
        self.held[slot] = prompt[: shared[source]]
        self._taken_at[slot] = next(self._clock)
        return slot, source

    def close_gaps(self, busy: Collection[int]) -> Iterator[tuple[int, int]]:
        """Swap busy slots with free ones until the busy are one range, and yield each such pair."""
        if not busy or max(busy) - min(busy) < len(busy):
            return
        ranges = (range(low, low + len(busy)) for low in range(min(busy), max(busy) - len(busy) + 2))
        target = max(map(set, ranges), key=lambda slots: len(slots.intersection(busy)))
        for stray, gap in zip({*busy} - target, target - {*busy}, strict=True):
            self.held[stray], self.held[gap] = self.held[gap], self.held[stray]
            self._taken_at[stray], self._taken_at[gap] = self._taken_at[gap], self._taken_at[stray]
            yield stray, gap


def common_length(a: list[int], b: list[int]) -> int:
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))
