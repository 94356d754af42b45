"""Running blocking calls beside an event loop, without a thread switch for a quick one or a stall for a slow one.

Handing a call to another thread costs more than a small model's whole run. So quick calls run on the loop's own
thread, but between the loop's turns, while it is stopped. If one turns out to be slow, which may depend on its values,
a new thread picks the loop up and carries on. While calls are slow they go to a pool of workers.
"""

from __future__ import annotations

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from time import perf_counter
from typing import Any, TypeVar

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

T = TypeVar("T")
Job = tuple["asyncio.Future[Any]", Callable[[], Any]]

QUICK = 0.001
"""Seconds a call, on recent average, below which a thread switch is not worth its cost."""
PATIENCE = 0.025
"""Seconds between two looks at the loop. It is never left stopped for more than two of these."""


class Relay:
    _loop: asyncio.AbstractEventLoop

    def __init__(self, workers: int) -> None:
        self._pool = ThreadPoolExecutor(workers, "engine_io.serve")
        self._jobs: deque[Job] = deque()
        self._baton = threading.Lock()  # held by the thread that drives the loop, and put down for each call
        self._ended = threading.Event()
        self._turns = 0
        self._cost = 0.0

    @property
    def slow(self) -> bool:
        """Whether calls now wait for a worker."""
        return self._cost > QUICK

    def call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """The result of `function`, which must release the GIL while it is slow. For the loop's coroutines."""
        future = self._loop.create_future()
        if self.slow:
            self._pool.submit(self._work, future, function)
        else:
            if not self._jobs:
                self._loop.stop()  # once this turn's other requests have been read
            self._jobs.append((future, function))
        return future

    def start(self, main: Coroutine[Any, Any, None]) -> Future[None]:
        """Run `main` on a new loop, in the background. The future is done once that loop has closed."""
        self._loop = new_event_loop()
        task = self._loop.create_task(_outlive(main))
        task.add_done_callback(lambda _: self._loop.stop())
        stopped: Future[None] = Future()
        threading.Thread(target=self._watch, args=(task, stopped), name="engine_io.serve", daemon=True).start()
        return stopped

    def _watch(self, main: asyncio.Task[None], stopped: Future[None]) -> None:
        seen = self._turns
        while not self._ended.is_set():
            if seen == self._turns and self._baton.acquire(blocking=False):
                self._relieve(main)
            seen = self._turns
            self._ended.wait(PATIENCE)
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._loop.close()
        _settle(stopped, None, main.exception())

    def _relieve(self, main: asyncio.Task[None]) -> None:
        """Give the baton to a new thread, and the calls that were waiting to the workers."""
        if self._turns:
            self._cost = 2 * QUICK
        while self._jobs:
            self._pool.submit(self._work, *self._jobs.popleft())
        threading.Thread(target=self._drive, args=(main,), name="engine_io.serve", daemon=True).start()

    def _drive(self, main: asyncio.Task[None]) -> None:
        while not main.done():
            self._loop.run_forever()
            self._turns += 1
            while self._jobs:
                future, function = self._jobs.popleft()
                self._baton.release()
                outcome = self._attempt(function)
                if not self._baton.acquire(blocking=False):
                    return self._send_back(future, outcome)
                _settle(future, *outcome)
                del future, function, outcome  # or they would keep their tensors while the server is idle
        self._ended.set()

    def _work(self, future: asyncio.Future[Any], function: Callable[[], Any]) -> None:
        self._send_back(future, self._attempt(function))

    def _attempt(self, function: Callable[[], T]) -> tuple[T | None, Exception | None]:
        start = perf_counter()
        try:
            return function(), None
        except Exception as error:
            return None, error
        finally:
            self._cost += (min(perf_counter() - start, 16 * QUICK) - self._cost) / 8

    def _send_back(self, future: asyncio.Future[T], outcome: tuple[T | None, Exception | None]) -> None:
        with suppress(RuntimeError):  # the server has stopped without waiting for this call
            self._loop.call_soon_threadsafe(_settle, future, *outcome)


def _settle(future: asyncio.Future[Any] | Future[Any], result: Any, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


async def _outlive(main: Coroutine[Any, Any, None]) -> None:
    """Await `main`, and then cancel the tasks that it left."""
    try:
        await main
    finally:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
