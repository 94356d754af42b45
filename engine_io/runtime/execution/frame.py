"""A plan made ready to run on one lane."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from engine_io.memory import inflight
from engine_io.memory.address import address_of
from engine_io.ops.create import empty_map, window
from engine_io.ops.values import as_bytes, readable
from engine_io.runtime.backend import Backend, Call
from engine_io.runtime.execution.outputs import Outlet, Place, place_outputs
from engine_io.runtime.execution.results import SlabCopy
from engine_io.runtime.execution.slab import Slab, SlabLayout
from engine_io.runtime.planning.checks import wrong_target
from engine_io.runtime.planning.feed import Value
from engine_io.runtime.planning.plan import Plan
from engine_io.tensor.map import TensorMap, deferred_map, map_of
from engine_io.tensor.ordering import settle
from engine_io.tensor.tensor import Tensor
from engine_io.types.layout import NCHW
from engine_io.types.location import CPU, GPU

Produced = dict[str, Tensor]
"""Outputs, where the engine wrote them."""


class Frame:
    """A backend's call, with its small tensors bound for good in a slab: one that is `shared`, or else its own. The
    others are bound on each run. It is used by whoever has its lane."""

    _may_return_early = False

    def __init__(self, backend: Backend, plan: Plan, call: Call, shared: Callable[[int], Slab] | None) -> None:
        self.plan, self._call, self._device = plan, call, backend.device
        self.outlets = outlets = place_outputs(backend, plan, call.shapes)
        self._layout = layout = SlabLayout(plan, outlets, self._device)
        self._slab = slab = shared(layout.size) if shared else Slab(layout.size, self._device)
        self.staged: dict[str, Tensor] = {}
        """The slab's place for each staged input."""
        self._produced: Produced = {}
        for name, at in layout.inputs.items():
            self.staged[name] = window(slab.host, at, plan.routes[name].memory_shape, plan.routes[name].spec.dtype)
            call.bind_input(name, slab.engine.ptr + at)
        for name, at in layout.outputs.items():
            outlet = outlets[name]
            self._produced[name] = outlet.declared(window(slab.host, at, outlet.memory_shape, outlet.spec.dtype))
            call.bind_output(name, slab.engine.ptr + at, outlet.shape)
        self._slots = [(name, (as_bytes(t) if t.dtype.packed else t).numpy()) for name, t in self.staged.items()]
        self._loose = [name for name, route in plan.routes.items() if not route.staged]
        places = {outlet.place for outlet in outlets.values()}
        self._moving = bool(self._loose or places - {Place.SLAB, Place.BACKEND})
        self._collects = Place.BACKEND in places
        self._fresh = {n: (o.memory_shape, o.spec.dtype) for n, o in outlets.items() if o.place is Place.FRESH}
        self._reader = None
        if all(self._comes_as_array(outlets[name]) for name in plan.wanted):
            wanted, span = {name: self._produced[name] for name in plan.wanted}, layout.download
            source = slab.host[span.start : span.stop] if len(wanted) > 1 else wanted[plan.wanted[0]]
            self._results, self._reader = source.numpy(), SlabCopy(wanted, source)

    def _comes_as_array(self, outlet: Outlet) -> bool:
        """Whether a copy of the slab's bytes is all that the caller needs of an output."""
        is_plain = outlet.layout is NCHW and not outlet.spec.dtype.packed and outlet.spec.name not in self.plan.targets
        return is_plain and outlet.place is Place.SLAB and outlet.destination is CPU

    def run(self, values: dict[str, Value], targets: dict[str, Tensor], stream: Any) -> TensorMap:
        """Execute, and hand back outputs that the caller owns."""
        produced = self.execute(values, targets, stream)
        if self._reader:
            return deferred_map(self._reader, self._results.copy())
        return map_of(self.deliver(self.plan.wanted, produced, targets, stream))

    def execute(self, values: dict[str, Value], targets: dict[str, Tensor], stream: Any) -> Produced:
        """Stage, bind and run."""
        for name, slot in self._slots:
            slot[...] = values[name]
        produced = self._attach(values, targets) if self._moving else self._produced
        self._launch(values, produced, stream)
        return produced | self._call.collect() if self._collects else produced

    def _launch(self, values: dict[str, Value], produced: Produced, stream: Any) -> None:
        if self.plan.targets and inflight.busy():  # an upload may still be reading a pinned target
            settle(*produced.values())
        self._call.execute()

    def _attach(self, values: dict[str, Value], targets: dict[str, Tensor]) -> Produced:
        """Bind what is not in the slab."""
        for name in self._loose:
            value = values[name]
            if not isinstance(value, Tensor) and not ((flags := value.flags).c_contiguous and flags.aligned):
                values[name] = value = value.copy()
            self._call.bind_input(name, value.ptr if isinstance(value, Tensor) else address_of(value))
        produced = self._produced.copy()
        fresh = self._fresh and empty_map(self._fresh, CPU if self._device is None else GPU, self._device or 0)
        for name, outlet in self.outlets.items():
            if outlet.place is Place.TARGET:
                produced[name] = targets[name]
            elif outlet.place is Place.INPUT:
                memory = readable(values[self.plan.aliases[name]])
                produced[name] = outlet.declared(window(memory, 0, outlet.memory_shape, outlet.spec.dtype))
            elif fresh and outlet.place is Place.FRESH:
                produced[name] = outlet.declared(fresh[name])
            else:
                continue
            self._call.bind_output(name, produced[name].ptr, outlet.shape)
        return produced

    def pin(self, values: dict[str, Value], targets: dict[str, Tensor], resident: set[str]) -> Produced:
        """For a caller who will pass this same memory to every run, and writes the `resident` inputs straight into the
        slab: bind now whatever no conversion will replace."""
        self._slots = [(name, slot) for name, slot in self._slots if name not in resident]
        if not any(self.plan.routes[name].steps for name in self._loose):
            self._produced, self._moving = self._attach(values, targets), False
        return self._produced

    def deliver(self, names: tuple[str, ...], produced: Produced, targets: dict[str, Tensor], stream: Any) -> Produced:
        """The named outputs, moved to where the caller wants them."""
        for name, target in self.plan.targets.items() if self._collects else ():
            if self.outlets[name].place is Place.BACKEND and produced[name].logical_shape != target.shape:
                raise wrong_target(self.outlets[name].spec, produced[name].logical_shape, target.shape)
        stream = stream if self._may_return_early else None
        return {n: self.outlets[n].deliver(produced[n], targets.get(n), self._device, stream) for n in names}

    def close(self) -> None:
        self._call.close()
