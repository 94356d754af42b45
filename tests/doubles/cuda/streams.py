"""Streams, events and graphs: queues of work that is done only when something waits for it."""

import collections
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

GLOBAL, THREAD_LOCAL, RELAXED = range(3)


@dataclass(frozen=True)
class Task:
    """Something for a stream to do. `action` is given an `Access`; `uses` are allocations that must outlive it."""

    label: str
    action: Callable | None = None
    uses: tuple = ()
    on_replay: Callable | None = None
    """Called at each launch of a graph that holds the task, to refuse one that is stale."""


@dataclass(eq=False)
class Work:
    """A task in a stream's queue."""

    task: Task | None
    label: str
    stream: "Stream"
    queued_at: int
    after: dict
    """Other stream -> the time up to which its work comes before this."""
    done_at: int | None = None
    polls: int = 0
    seconds: float = 0.0

    def follows(self, earlier):
        """Whether a stream, an event or a wait on the host puts this after `earlier`, which is done."""
        return (
            earlier.stream is self.stream
            or earlier.done_at < self.queued_at
            or earlier.queued_at <= self.after.get(earlier.stream, -1)
        )


@dataclass(eq=False)
class Capture:
    mode: int
    thread: int = field(default_factory=threading.get_ident)
    tasks: list = field(default_factory=list)
    spoiled: bool = False

    def forbids_unsafe_calls(self):
        return self.mode == GLOBAL or (self.mode == THREAD_LOCAL and self.thread == threading.get_ident())


@dataclass(eq=False)
class Stream:
    device: int
    blocking: bool
    """Whether it is ordered against the device's legacy stream."""
    default: bool = False
    queue: collections.deque = field(default_factory=collections.deque, repr=False)
    after: dict = field(default_factory=dict, repr=False)
    capture: Capture | None = None

    def wait_for(self, work):
        """Put all later work of this stream after `work`."""
        if work is None or work.done_at is not None or work.stream is self:
            return
        merged = {}
        for stream, time in (*self.after.items(), *work.after.items(), (work.stream, work.queued_at)):
            if stream is not self and stream.queue and stream.queue[0].queued_at <= time:
                merged[stream] = max(time, merged.get(stream, -1))
        self.after = merged

    @property
    def last(self):
        return self.queue[-1] if self.queue else None


@dataclass(eq=False)
class Event:
    device: int
    timed: bool
    record: Work | None = field(default=None, repr=False)
    capture: Capture | None = None


@dataclass(eq=False)
class Graph:
    device: int
    tasks: tuple = field(repr=False)


@dataclass(eq=False)
class GraphExec:
    device: int
    tasks: tuple = field(repr=False)
    last_launch: Work | None = field(default=None, repr=False)
