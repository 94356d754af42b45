"""The Engine: a loaded model, as its users see it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NoReturn, TypeVar

from engine_io.errors import ArgumentError, listed, quoted
from engine_io.memory.stream import Event, Stream
from engine_io.runtime.backend import Backend
from engine_io.runtime.binder import Binder
from engine_io.runtime.binding import Binding
from engine_io.runtime.closing import as_finalizer
from engine_io.runtime.explain import Treatment, explain
from engine_io.runtime.pending import Pending, Workers
from engine_io.runtime.planning.checks import Given, check_names
from engine_io.runtime.planning.plan import Job
from engine_io.tensor.map import TensorMap
from engine_io.types.location import CPU, GPU, Location
from engine_io.types.spec import TensorSpec
from engine_io.types.tensor_type import Signature

_E = TypeVar("_E", bound="Engine")
_CONTEXTS_ON_A_GPU = 2  # one run's copies overlap another's compute; each more costs a scratch block
_CONTEXTS_ON_THE_HOST = 32


class Engine:
    """A model that `load_engine` has loaded. Any number of threads may use it at once."""

    _binding_type = Binding

    def __init__(
        self, backend: Backend, contexts: int | None = None, graphs: bool = True, check_dims: bool = True
    ) -> None:
        self.backend: str = backend.name
        self.inputs: Mapping[str, TensorSpec] = MappingProxyType(backend.inputs)
        self.outputs: Mapping[str, TensorSpec] = MappingProxyType(backend.outputs)
        self.details: Mapping[str, object] = MappingProxyType(backend.details)
        self.location: Location = CPU if backend.device is None else GPU
        """Where it computes: memory there can be bound in place."""
        self.device: int = backend.device or 0
        contexts = contexts or (_CONTEXTS_ON_A_GPU if self.location is GPU else _CONTEXTS_ON_THE_HOST)
        self._binder = Binder(backend, contexts, graphs, check_dims)
        self._workers = Workers(contexts)
        self._release = weakref.finalize(self, as_finalizer, backend, self._binder.close)

    def run(
        self,
        feed: Mapping[str, Any] = MappingProxyType({}),
        outputs: Iterable[str] | None = None,
        out: Mapping[str, Any] | None = None,
        location: Location | str = CPU,
        stream: Any = None,
        cast: bool = False,
    ) -> TensorMap:
        """Run the model on `feed`, which it never changes, and return `outputs` (by default all) in `location`.

        The results belong to the caller. `out` names memory to write them to; an input's own memory there updates that
        input in place. `cast` allows conversions that round. The run starts after the work now on `stream`. It waits
        for its results, unless there is a `stream` and they all stay on the GPU: then that stream waits for them.
        """
        binder = self._binder
        return binder.execute(binder.prepare(feed, outputs, out, location, stream, cast))

    def submit(
        self,
        feed: Mapping[str, Any] = MappingProxyType({}),
        outputs: Iterable[str] | None = None,
        out: Mapping[str, Any] | None = None,
        location: Location | str = CPU,
        stream: Any = None,
        cast: bool = False,
    ) -> Pending:
        """`run`, without waiting. Names, types and shapes are checked at once. The feed's memory must not change until
        the run is done."""
        plan, values, targets, _ = self._binder.prepare(feed, outputs, out, location, stream, cast)
        ready = None if stream is None else Event(self.device).record(Stream.of(stream, self.device))
        return self._workers.submit(partial(self._run_when, ready, (plan, values, targets, None)))

    def _run_when(self, ready: Event | None, job: Job) -> TensorMap:
        if ready:
            ready.synchronize()
        return self._binder.execute(job)

    def bind(
        self,
        feed: Mapping[str, Any],
        out: Mapping[str, Any] | None = None,
        outputs: Iterable[str] | None = None,
        location: Location | str = CPU,
        cast: bool = False,
    ) -> Binding:
        """Check a run once and fix its memory. The binding shares the feed's state, and its Tensors that are pinned or
        that the engine can read where they are; it copies the rest. On ONNX Runtime one trial run finds the shapes of
        the outputs, unless the run would change state."""
        return self._binding_type(self._binder, feed, out, outputs, location, cast, owner=self)

    def check(self, feed: Mapping[str, Any], cast: bool = False) -> None:
        """Raise what `run` would raise before it ran, for a feed or for a TensorMap's `signature()`."""
        if isinstance(feed, Mapping) and any(isinstance(value, Signature) for value in feed.values()):
            check_names(self.inputs, feed)
            self._binder.planner.check({name: _given(name, each) for name, each in feed.items()}, {}, cast)
            return
        plan, values, _, _ = self._binder.prepare(feed, None, None, CPU, None, cast)
        for name, steps in plan.converting.items():
            plan.apply(name, [step for step in steps if step.action == "cast"], values[name], None)

    def explain(
        self,
        feed: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        out: Mapping[str, Any] | None = None,
        location: Location | str = CPU,
        cast: bool = False,
    ) -> list[Treatment]:
        """What the next such `run` would do with each tensor, and why. Nothing is run."""
        plan, values, _, _ = self._binder.prepare(feed, outputs, out, location, None, cast)
        lane = self._binder.lanes.free()
        outlets = lane.alone(lane.shared_frame, plan).outlets
        return explain(plan, feed, values, outlets, self._binder.backend.device)

    def close(self) -> None:
        """Finish the runs under way, and free the engine. Results stay valid. Closing again does nothing."""
        self._workers.close()
        self._binder.close()
        self._release.detach()

    def __enter__(self: _E) -> _E:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("an Engine cannot be pickled or copied; load the model again in each process")

    def __rich__(self) -> Any:
        from engine_io.debug.show import renderable

        return renderable(self)

    def __repr__(self) -> str:
        where = self.location.label(self.device)
        return f"Engine[backend={self.backend}, where={where}, {listed(self.inputs)} -> {listed(self.outputs)}]"


def _given(name: str, signature: object) -> Given:
    if not isinstance(signature, Signature):
        raise ArgumentError(f"input {quoted(name)}: pass a feed or a signature, not a mix of the two")
    kind, shape = signature
    return Given(kind.dtype, kind.layout.memory_shape(shape, kind.dtype), shape, kind.layout, kind.location)
