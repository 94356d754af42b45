"""Lanes: what one run at a time needs, and the bounded pool of them that lets runs overlap."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import count
from typing import Any, TypeVar
from weakref import WeakSet

from engine_io.errors import DeviceError, EngineError
from engine_io.memory.address import immortalise
from engine_io.memory.device import Device
from engine_io.memory.stream import Event, Stream
from engine_io.runtime.backend import Backend
from engine_io.runtime.device_frame import DeviceFrame
from engine_io.runtime.feed import Value
from engine_io.runtime.frame import Frame, Produced
from engine_io.runtime.plan import Plan
from engine_io.runtime.slab import Slab
from engine_io.tensor.map import TensorMap
from engine_io.tensor.tensor import Tensor

_T = TypeVar("_T")
MOST_PLANS = 256
_MOST_GRAPHS = 16


def closed_error() -> EngineError:
    return EngineError("the engine is closed; load it again to run it")


def _current(backend: Backend) -> AbstractContextManager[object]:
    return nullcontext() if backend.device is None else Device.of(backend.device)


def as_finalizer(backend: Backend, work: Callable[[], object]) -> None:
    """Clean up from a finalizer, which may have interrupted a capture and has nobody to tell of a failure."""

    def quietly() -> None:
        with suppress(DeviceError):
            work()

    if backend.device is None:
        work()
    else:
        Device.of(backend.device).outside_capture(quietly)


class Lane:
    """A session, its stream, a slab, and the frames that take turns on them. Use it through `alone`."""

    def __init__(self, backend: Backend, graphs: bool) -> None:
        self.backend, self.current = backend, _current(backend)
        self._lock = threading.RLock()  # which, unlike a Lock, only its holder can release
        self.busy = False
        self.closed, self._pid = False, os.getpid()
        self.stream = None if backend.device is None else Stream(backend.device)
        with self.current:
            self._session = backend.open(self.stream)
        self.frames: dict[Plan, Frame] = {}
        self.unfinished: Event | None = None
        """The end of a run that was left running."""
        self.most_graphs = _MOST_GRAPHS if graphs else 0
        self._graphs: dict[Frame, DeviceFrame] = {}
        self._private: set[Frame] = set()
        self._retired: deque[Frame] = deque()
        self._slab: Slab | None = None

    @property
    def inherited(self) -> bool:
        """Whether it is on a GPU and this is a forked child, where even destroying what it holds would crash."""
        return self.backend.device is not None and os.getpid() != self._pid

    def alone(self, work: Callable[..., _T], *args: Any) -> _T:
        """`work(*args)`, with no other thread on the lane."""
        try:  # not `with`: in some Python versions, Ctrl-C just after the lock is taken skips its release
            self._lock.acquire()
            self.busy = True
            return work(*args)
        finally:
            self.busy = False
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # interrupted while waiting for it
                pass

    def run(self, plan: Plan, values: dict[str, Value], targets: dict[str, Tensor], stream: Any) -> TensorMap:
        return (self.frames.get(plan) or self.frame(plan)).run(values, targets, stream)

    def frame(self, plan: Plan, private: bool = False) -> Frame:
        """A new frame. The lane caches it, unless it is `private`: then it lives until it is retired."""
        if self.closed:
            raise closed_error()
        self._reap()
        if len(self.frames) >= MOST_PLANS:
            self._close([self.frames.pop(next(iter(self.frames)))])
        with self.current:
            call = self._session.prepare(plan.profile, plan.shapes, plan.shape_values, plan.wanted)
            try:
                frame = (DeviceFrame if self.stream else Frame)(self, plan, call, private)
            except BaseException:
                call.close()
                raise
        if private:
            self._private.add(frame)
        else:
            self.frames[plan] = frame
        return frame

    def pin(self, frame: Frame, values: dict[str, Value], targets: dict[str, Tensor], resident: set[str]) -> Produced:
        if self.closed:
            raise closed_error()
        with self.current:
            return frame.pin(values, targets, resident)

    def slab(self, size: int) -> Slab:
        """The shared slab. Growing it moves it, which ends the frames that were bound to it."""
        if self._slab is None or self._slab.size < size:
            self._close_shared()
            self._slab = Slab(max(2**16, 1 << (size - 1).bit_length()), self.backend.device)
        return self._slab

    def keep_graph(self, frame: DeviceFrame) -> None:
        self._graphs[frame] = frame
        if len(self._graphs) > self.most_graphs:
            self._graphs.pop(next(iter(self._graphs))).drop_graph()

    def finish(self) -> None:
        """Wait for a run that was left running."""
        if self.unfinished:
            self.unfinished.synchronize()
            self.unfinished = None

    def retire(self, frame: Frame) -> None:
        """End a private frame, now or when the lane is next free. Finalizers call this, so it waits for no lock."""
        if not self.inherited:
            self._retired.append(frame)
            as_finalizer(self.backend, self._reap_if_free)

    def _reap_if_free(self) -> None:
        if not self.busy and self._lock.acquire(blocking=False):
            try:
                self.alone(self._reap)
            finally:
                self._lock.release()

    def _reap(self) -> None:
        while self._retired:
            if (frame := self._retired[0]) in self._private:
                self._close([frame])
                self._private.remove(frame)
            self._retired.popleft()

    def _close(self, frames: list[Frame]) -> None:
        if self.stream and self.unfinished:
            self.stream.drain()
        with self.current:
            for frame in frames:
                self._graphs.pop(frame, None)
                frame.close()

    def _close_shared(self) -> None:
        self._close(list(self.frames.values()))
        self.frames = {}
        self._slab = None

    def close(self) -> None:
        if self.closed:
            return
        with self.current:
            self.closed = True
            if self.stream:
                self.stream.drain()
            self._close_shared()
            self._close(list(self._private))
            self._private.clear()
            self._session.close()
        self.stream = self.unfinished = None


class Lanes:
    """Up to `most` lanes on one backend, opened as concurrent runs need them."""

    def __init__(self, backend: Backend, most: int, graphs: bool) -> None:
        self._backend, self._graphs, self.most = backend, graphs, most
        self._lock = threading.RLock()
        self._turn = count()
        self._closed = False
        try:
            self.first = Lane(backend, graphs)
        except BaseException:
            with _current(backend):
                backend.close()
            raise
        self._shared = [self.first]
        self._every = WeakSet(self._shared)

    def free(self) -> Lane:
        """A lane that no one seems to be using or, if all are in use, one to queue for."""
        with self._lock:
            return next((lane for lane in self._shared if not lane.busy), None) or self._next()

    def for_binding(self) -> Lane:
        """On the host a lane costs nothing, so a binding gets its own. On a GPU, bindings share scratch memory."""
        with self._lock:
            if self._backend.device is None:
                return self._open()
            turn = next(self._turn) % self.most
            return self._shared[turn] if turn < len(self._shared) else self._next()

    def _next(self) -> Lane:
        if len(self._shared) >= self.most:
            return self._shared[next(self._turn) % self.most]
        self._shared.append(self._open())
        return self._shared[-1]

    def _open(self) -> Lane:
        if self._closed:
            raise closed_error()
        self._every.add(lane := Lane(self._backend, self._graphs))
        return lane

    def close(self) -> None:
        """Wait for the runs in progress, and free everything, in the order that CUDA and TensorRT require."""
        with self._lock:
            self._closed = True
        if self.first.inherited:
            immortalise([self, *self._every])
            return
        for lane in list(self._every):
            lane.alone(lane.close)
        with self._lock, _current(self._backend):
            self._backend.close()
