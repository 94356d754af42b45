"""An engine that saves its bad runs. It is a subclass, so an engine that does not record pays nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar

from engine_io.memory.stream import Event
from engine_io.runtime.binding import Binding
from engine_io.runtime.engine import Engine
from engine_io.runtime.pending import Pending
from engine_io.runtime.planning.plan import Job
from engine_io.runtime.recorder import Recorder
from engine_io.tensor.map import TensorMap
from engine_io.types.location import CPU, Location

_T = TypeVar("_T")


class _RecordingBinding(Binding):
    watch: Callable[..., TensorMap]

    def run(self, stream: Any = None) -> TensorMap:
        return self.watch(partial(super().run, stream), stream=stream)


class RecordingEngine(Engine):
    """An Engine whose runs, submitted runs and bindings all pass by a `Recorder`."""

    _binding_type = _RecordingBinding

    def __init__(self, recorder: Recorder, *args: Any) -> None:
        super().__init__(*args)
        self._recorder = recorder

    def run(
        self,
        feed: Mapping[str, Any] = MappingProxyType({}),
        outputs: Iterable[str] | None = None,
        out: Mapping[str, Any] | None = None,
        location: Location | str = CPU,
        stream: Any = None,
        cast: bool = False,
    ) -> TensorMap:
        run = partial(super().run, feed, outputs, out, location, stream, cast)
        return self._recorder.watch(run, self.inputs, feed, bool(out), stream)

    def submit(self, feed: Mapping[str, Any] = MappingProxyType({}), *args: Any, **options: Any) -> Pending:
        return self._unless_refused(partial(super().submit, feed, *args, **options), feed)

    def _run_when(self, ready: Event | None, job: Job) -> TensorMap:
        if ready:
            ready.synchronize()
        _, values, targets, _ = job
        return self._recorder.watch(partial(super()._run_when, None, job), self.inputs, values, bool(targets), None)

    def bind(
        self, feed: Mapping[str, Any], out: Mapping[str, Any] | None = None, *args: Any, **options: Any
    ) -> Binding:
        binding = self._unless_refused(partial(super().bind, feed, out, *args, **options), feed)
        assert isinstance(binding, _RecordingBinding)
        binding.watch = partial(self._recorder.watch, specs=self.inputs, feed=binding.inputs, writes=bool(out))
        return binding

    def _unless_refused(self, start: Callable[[], _T], feed: Any) -> _T:
        try:
            return start()
        except Exception as error:
            self._recorder.failed(self.inputs, feed, error)
            raise
