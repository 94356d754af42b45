"""A frame on a GPU: one upload, the run and one download, replayed as a CUDA graph once they repeat."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from engine_io.errors import EngineIOError
from engine_io.memory.stream import Graph, Stream
from engine_io.runtime.backend import Backend, Call
from engine_io.runtime.execution.device_queue import DeviceQueue
from engine_io.runtime.execution.frame import Frame, Produced
from engine_io.runtime.execution.slab import Slab
from engine_io.runtime.planning.feed import Value
from engine_io.runtime.planning.plan import Plan
from engine_io.tensor.ordering import leave, order
from engine_io.tensor.tensor import Tensor
from engine_io.types.location import GPU

_RUNS_BEFORE_A_GRAPH = 2
_BACKOFF = 8  # a graph that was pushed out waits this much longer each time, so that many shapes do not thrash


class DeviceFrame(Frame):
    """A run waits for its results, unless the caller names a stream and they all stay on the GPU."""

    def __init__(
        self, backend: Backend, plan: Plan, call: Call, shared: Callable[[int], Slab] | None, queue: DeviceQueue
    ) -> None:
        super().__init__(backend, plan, call, shared)
        self._queue, self._stream, self._private = queue, queue.stream, not shared
        on_gpu = all(outlet.destination in (GPU, None) for outlet in self.outlets.values())
        on_gpu &= all(target.device == self._device for target in plan.targets.values())
        # A private slab is the caller's too, who may rewrite its inputs as soon as the run returns.
        self._may_return_early = on_gpu and not (self._collects or (self._private and self._layout.upload))
        self._graph: Graph | None = None
        self._patience = self._countdown = _RUNS_BEFORE_A_GRAPH if queue.graphs else 0

    def execute(self, values: dict[str, Value], targets: dict[str, Tensor], stream: Any) -> Produced:
        with self._stream.device:
            if self._slots:
                self._queue.finish()  # an earlier upload may still be reading the slab
            try:
                return super().execute(values, targets, stream)
            except BaseException:
                self._stream.drain()  # what was queued must end before its memory goes
                raise

    def _launch(self, values: dict[str, Value], produced: Produced, stream: Any) -> None:
        caller = None if stream is None else Stream.of(stream, self._stream.device.index)
        tensors = [tensor for tensor in produced.values() if self._private or tensor.location is GPU]
        tensors += [value for name in self._loose if isinstance(value := values[name], Tensor)]
        if tensors or caller:
            order(self._stream, tensors, caller)
        capture = self._countdown > 0 and self._due()
        if self._graph:
            self._graph.launch()
        else:
            self._enqueue()
        if caller and self._may_return_early and not capture:
            self._queue.unfinished = leave(self._stream, tensors)
            caller.wait(self._queue.unfinished)
            return
        self._stream.synchronize()
        self._queue.unfinished = None
        if capture:
            self._capture()

    def _enqueue(self) -> None:
        host, device = self._slab.host.ptr, self._slab.engine.ptr
        if span := self._layout.upload:
            self._stream.upload(device + span.start, host + span.start, len(span))
        self._call.execute()
        if span := self._layout.download:
            self._stream.download(host + span.start, device + span.start, len(span))

    def _due(self) -> bool:
        """Whether this run is the warm-up of a graph. It is a run that the caller asked for, and capturing executes
        nothing, so state is never updated twice."""
        self._countdown -= 1
        if not (self._countdown or self._moving or self._collects):
            with suppress(EngineIOError):  # a graph only saves time, so having no memory for one is no error
                return self._call.isolate(True)
        return False

    def _capture(self) -> None:
        self._graph = Graph.capture(self._stream, self._enqueue)
        if self._graph:
            self._queue.keep_graph(self, self._drop_graph)
        else:
            self._call.isolate(False)

    def _drop_graph(self) -> None:
        """Go back to plain runs. The stream is idle."""
        if self._graph:
            self._graph = None
            self._stream.device.bury(wait=True)
            self._call.isolate(False)
            self._patience = self._countdown = self._patience * _BACKOFF

    def close(self) -> None:
        self._queue.release(self)
        self._drop_graph()
        super().close()
