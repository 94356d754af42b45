"""A lane: what one run at a time needs."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from engine_io.runtime.backend import Backend
from engine_io.runtime.closing import as_finalizer, closed_error, context_of
from engine_io.runtime.execution.device_frame import DeviceFrame
from engine_io.runtime.execution.device_queue import DeviceQueue
from engine_io.runtime.execution.frame import Frame, Produced
from engine_io.runtime.execution.slab import Slab
from engine_io.runtime.planning.feed import Value
from engine_io.runtime.planning.plan import MOST_PLANS, Job, Plan
from engine_io.tensor.map import TensorMap
from engine_io.tensor.tensor import Tensor

_A = TypeVar("_A")
_T = TypeVar("_T")


class Lane:
    """A session, its stream, a slab, and the frames that take turns on them. Use it through `alone`."""

    def __init__(self, backend: Backend, graphs: bool) -> None:
        self._backend, self._context = backend, context_of(backend)
        self._lock = threading.RLock()  # which, unlike a Lock, only its holder can release
        self.busy = False
        self.closed, self._pid = False, os.getpid()
        self._queue = None if backend.device is None else DeviceQueue(backend.device, graphs)
        with self._context:
            self._session = backend.open(self._queue.stream if self._queue else None)
        self._frames: dict[Plan, Frame] = {}
        self._private: set[Frame] = set()
        self._retired: deque[Frame] = deque()
        self._slab: Slab | None = None

    @property
    def inherited(self) -> bool:
        """Whether it is on a GPU and this is a forked child, where even destroying what it holds would crash."""
        return self._backend.device is not None and os.getpid() != self._pid

    def alone(self, work: Callable[[_A], _T], argument: _A) -> _T:
        """`work(argument)`, with no other thread on the lane."""
        try:  # not `with`: in some Python versions, Ctrl-C just after the lock is taken skips its release
            self._lock.acquire()
            self.busy = True
            return work(argument)
        finally:
            self.busy = False
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # interrupted while waiting for it
                pass

    def run(self, job: Job) -> TensorMap:
        plan, values, targets, stream = job
        return (self._frames.get(plan) or self.shared_frame(plan)).run(values, targets, stream)

    def shared_frame(self, plan: Plan) -> Frame:
        """The frame of `plan` on the lane's own slab. The latest ones are kept."""
        if plan not in self._frames:
            if len(self._frames) >= MOST_PLANS:
                self._close([self._frames.pop(next(iter(self._frames)))])
            self._frames[plan] = self._new_frame(plan, self._shared_slab)
        return self._frames[plan]

    def private_frame(self, plan: Plan) -> Frame:
        """A new frame with a slab of its own, which lives until it is retired."""
        self._private.add(frame := self._new_frame(plan, None))
        return frame

    def _new_frame(self, plan: Plan, shared: Callable[[int], Slab] | None) -> Frame:
        if self.closed:
            raise closed_error()
        self._reap()
        with self._context:
            call = self._session.prepare(plan.profile, plan.shapes, plan.shape_values, plan.wanted)
            try:
                if self._queue:
                    return DeviceFrame(self._backend, plan, call, shared, self._queue)
                return Frame(self._backend, plan, call, shared)
            except BaseException:
                call.close()
                raise

    def pin(self, frame: Frame, values: dict[str, Value], targets: dict[str, Tensor], resident: set[str]) -> Produced:
        if self.closed:
            raise closed_error()
        with self._context:
            return frame.pin(values, targets, resident)

    def _shared_slab(self, size: int) -> Slab:
        """Growing the slab moves it, which ends the frames that were bound to it."""
        if self._slab is None or self._slab.size < size:
            self._close_shared()
            self._slab = Slab(max(2**16, 1 << (size - 1).bit_length()), self._backend.device)
        return self._slab

    def retire(self, frame: Frame) -> None:
        """End a private frame, now or when the lane is next free. Finalizers call this, so it waits for no lock."""
        if not self.inherited:
            self._retired.append(frame)
            as_finalizer(self._backend, self._reap_if_free)

    def _reap_if_free(self) -> None:
        if not self.busy and self._lock.acquire(blocking=False):
            try:
                self.alone(Lane._reap, self)
            finally:
                self._lock.release()

    def _reap(self) -> None:
        while self._retired:
            if (frame := self._retired[0]) in self._private:
                self._close([frame])
                self._private.remove(frame)
            self._retired.popleft()

    def _close(self, frames: list[Frame]) -> None:
        with self._context:
            for frame in frames:
                frame.close()

    def _close_shared(self) -> None:
        self._close(list(self._frames.values()))
        self._frames.clear()
        self._slab = None

    def close(self) -> None:
        if self.closed:
            return
        with self._context:
            self.closed = True
            if self._queue:
                self._queue.stream.drain()
            self._close_shared()
            self._close(list(self._private))
            self._private.clear()
            self._session.close()
        self._queue = None
