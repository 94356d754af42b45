"""Joining the rows of concurrent requests into one run."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from engine_io.integrations.rows import Feed, likeness, rows_of, run_joined
from engine_io.serve.relay import Relay
from engine_io.tensor.map import TensorMap

Outputs = tuple[str, ...] | None
Run = Callable[[Feed, Outputs, int], TensorMap]
"""Runs a feed for the named outputs, on behalf of so many requests."""


@dataclass
class Batch:
    key: Hashable
    outputs: Outputs
    feeds: list[Feed] = field(default_factory=list)
    rows: int = 0
    full: asyncio.Event = field(default_factory=asyncio.Event)
    answers: asyncio.Task[list[TensorMap]] = field(init=False)


class Batcher:
    """A batch takes more requests until the moment that its run begins, so it fills while the engine is busy."""

    def __init__(self, run: Run, relay: Relay, most: int, delay: float) -> None:
        self._run, self._relay, self._most, self._delay = run, relay, most, delay
        self._open: dict[Hashable, Batch] = {}
        self._lock = threading.Lock()  # a worker closes a batch while the loop fills it

    async def run(self, feed: Feed, outputs: Outputs) -> TensorMap:
        if 0 < (rows := rows_of(feed)) < self._most:
            batch, index = self._join(feed, outputs, rows)
            if answers := await asyncio.shield(batch.answers):
                return answers[index]
        return await self._relay.call(partial(self._run, feed, outputs, 1))

    def _join(self, feed: Feed, outputs: Outputs, rows: int) -> tuple[Batch, int]:
        key = outputs, likeness(feed)
        with self._lock:
            batch = self._open.get(key)
            if batch and batch.rows + rows > self._most:
                batch.full.set()
                batch = None
            if batch is None:
                batch = self._open[key] = Batch(key, outputs)
                batch.answers = asyncio.create_task(self._send(batch))
            batch.feeds.append(feed)
            batch.rows += rows
            if batch.rows == self._most:
                batch.full.set()
            return batch, len(batch.feeds) - 1

    async def _send(self, batch: Batch) -> list[TensorMap]:
        if self._delay:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(batch.full.wait(), self._delay)
        try:
            return await self._relay.call(partial(self._answer, batch))
        finally:
            del batch.answers  # a cycle would hold the tensors until the next collection

    def _answer(self, batch: Batch) -> list[TensorMap]:
        with self._lock:
            if self._open.get(batch.key) is batch:
                del self._open[batch.key]
        if len(batch.feeds) == 1:
            return [self._run(batch.feeds[0], batch.outputs, 1)]
        return run_joined(lambda feed: self._run(feed, batch.outputs, len(batch.feeds)), batch.feeds)
