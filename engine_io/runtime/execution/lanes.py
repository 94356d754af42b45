"""The bounded pool of lanes that lets runs overlap."""

from __future__ import annotations

import threading
from itertools import count
from weakref import WeakSet

from engine_io.memory.address import immortalise
from engine_io.runtime.backend import Backend
from engine_io.runtime.closing import closed_error, context_of
from engine_io.runtime.execution.lane import Lane


class Lanes:
    """Up to `most` lanes on one backend, opened as concurrent runs need them."""

    def __init__(self, backend: Backend, most: int, graphs: bool) -> None:
        self._backend, self._graphs, self._most = backend, graphs, most
        self._lock = threading.RLock()
        self._turn = count()
        self._closed = False
        try:
            self.first = Lane(backend, graphs)
        except BaseException:
            with context_of(backend):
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
            turn = next(self._turn) % self._most
            return self._shared[turn] if turn < len(self._shared) else self._next()

    def _next(self) -> Lane:
        if len(self._shared) >= self._most:
            return self._shared[next(self._turn) % self._most]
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
            lane.alone(Lane.close, lane)
        with self._lock, context_of(self._backend):
            self._backend.close()
