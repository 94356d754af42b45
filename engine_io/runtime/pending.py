"""A run that was submitted and may not have finished."""

from __future__ import annotations

from collections.abc import Generator
from concurrent.futures import Future
from typing import Any

from engine_io.tensor.map import TensorMap


class Pending:
    """Call `wait()` or `await` it, from any thread and any number of times. Either raises what the run raised."""

    def __init__(self, future: Future[TensorMap]) -> None:
        self.future = future

    def done(self) -> bool:
        return self.future.done()

    def wait(self, timeout: float | None = None) -> TensorMap:
        """The outputs. After `timeout` seconds it raises `concurrent.futures.TimeoutError`, and the run goes on."""
        return self.future.result(timeout)

    def __await__(self) -> Generator[Any, None, TensorMap]:
        import asyncio

        return asyncio.shield(asyncio.wrap_future(self.future)).__await__()  # one waiter's cancel must not end others'
