"""A lane's side of a GPU."""

from __future__ import annotations

from collections.abc import Callable

from engine_io.memory.stream import Event, Stream

_MOST_GRAPHS = 16


class DeviceQueue:
    """The stream that a lane's frames share, the run that was left on it, and the graphs that were captured on it."""

    def __init__(self, device: int, graphs: bool) -> None:
        self.stream, self.graphs = Stream(device), graphs
        self.unfinished: Event | None = None
        """The end of a run that was left running."""
        self._kept: dict[object, Callable[[], None]] = {}

    def finish(self) -> None:
        """Wait for a run that was left running."""
        if self.unfinished:
            self.unfinished.synchronize()
            self.unfinished = None

    def keep_graph(self, frame: object, drop: Callable[[], None]) -> None:
        """Count the graph of `frame`. With too many, the oldest is told to `drop` its own."""
        self._kept[frame] = drop
        if len(self._kept) > _MOST_GRAPHS:
            self._kept.pop(next(iter(self._kept)))()

    def release(self, frame: object) -> None:
        """Make it safe to close `frame`."""
        if self.unfinished:
            self.stream.drain()
        self._kept.pop(frame, None)
