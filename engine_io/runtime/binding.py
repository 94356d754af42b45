"""A run on fixed memory: checked once, and run many times."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from engine_io.errors import ArgumentError, EngineError, quoted
from engine_io.ops.copy import clone, copy
from engine_io.ops.create import uninitialised
from engine_io.ops.values import readable
from engine_io.runtime.binder import Binder
from engine_io.runtime.closing import closed_error
from engine_io.runtime.execution.outputs import Place
from engine_io.runtime.planning.checks import as_declared
from engine_io.runtime.planning.feed import Value, gather
from engine_io.runtime.planning.inputs import obstacle
from engine_io.runtime.planning.plan import Plan
from engine_io.tensor.map import TensorMap
from engine_io.tensor.tensor import Tensor
from engine_io.types.layout import NCHW
from engine_io.types.location import CPU, CPU_PINNED, GPU, Location


class BoundMap(TensorMap):
    """A binding's tensors. Replacing one would not reach the engine, so that is refused."""

    __slots__ = ()

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self._items = tensors

    def __setitem__(self, name: str, value: Any = None) -> NoReturn:
        raise ArgumentError(
            f"{quoted(name)} is bound to fixed memory; write into it with engine_io.copy(tensor, values)"
        )

    __delitem__ = pop = __setitem__  # type: ignore[assignment]

    def clear(self) -> None:
        for name in self:
            del self[name]


class Binding:
    """Write into `inputs`, call `run`, and read `outputs`, which the next run overwrites. See `Engine.bind`."""

    def __init__(
        self,
        binder: Binder,
        feed: Mapping[str, Any],
        out: Mapping[str, Any] | None,
        outputs: Iterable[str] | None,
        location: Location | str,
        cast: bool,
        owner: object,
    ) -> None:
        plan, values, self._given_targets, _ = binder.prepare(feed, outputs, out, location, None, cast)
        self._binder, self._owner = binder, owner
        self._wanted, self._location = plan.wanted, plan.location
        self._inputs, self._copied = self._own_inputs(feed, plan, values)
        self._outputs: dict[str, Tensor] = {}
        self._maps = BoundMap(self._inputs), BoundMap(self._outputs)
        self._lane = binder.lanes.for_binding()
        self._retire: Any = None
        self._guessed: list[str] = []
        self._resident: set[str] = set()
        self._values: dict[str, Value] = {}
        self._build({})
        own = self._own_outputs()
        if bound := {name: tensor for name, tensor in own.items() if self._can_bind(name, tensor)}:
            self._guessed = [name for name in bound if self._frame.outlets[name].place is Place.BACKEND]
            self._build(bound)
        self._outputs |= own

    @property
    def inputs(self) -> TensorMap:
        return self._maps[0]

    @property
    def outputs(self) -> TensorMap:
        return self._maps[1]

    def _own_inputs(
        self, feed: Mapping[str, Any], plan: Plan, values: dict[str, Value]
    ) -> tuple[dict[str, Tensor], set[str]]:
        """The caller's Tensors where they can be used as they are, and otherwise copies; and the copies' names."""
        device, inputs, copied = self._binder.backend.device, {}, set()
        for name, value in values.items():
            if name in plan.shape_values:  # fixed, like the shapes that they decide
                inputs[name] = readable(plan.shape_values[name]).broadcast_to(plan.shapes[name])
                continue
            steps, given = plan.routes[name].steps, feed[name]
            casts = bool(steps) and steps[0].action == "cast"
            tensor = given if isinstance(given, Tensor) else readable(value)
            uploads = tensor.location is CPU_PINNED and tensor.contiguous
            usable = tensor is given and not casts and (uploads or not obstacle(tensor, device))
            if not (usable or name in plan.state.values()):
                home = GPU if tensor.location is GPU and device is not None else CPU
                tensor = clone(plan.apply(name, steps[:1], value, None) if casts else tensor, home, device)
                copied.add(name)
            inputs[name] = tensor
        return inputs, copied

    def _own_outputs(self) -> dict[str, Tensor]:
        """Memory for the results that have none yet. Where the backend computes no shapes, a trial run shows them."""
        backend, own, unknown = self._binder.backend, {}, []
        for name in self._wanted:
            outlet = self._frame.outlets[name]
            if name not in self._outputs and outlet.place is Place.BACKEND:
                unknown.append(name)
            elif name not in self._outputs:
                own[name] = uninitialised(outlet.shape, outlet.spec.dtype, self._location, backend.device or 0)
        if unknown and backend.repeatable and not self._frame.plan.state:
            with suppress(EngineError):  # the feed may be a placeholder, which the caller has yet to fill
                own |= self._plain_run(unknown, None)
        return own

    def _can_bind(self, name: str, tensor: Tensor) -> bool:
        """A shape from a trial is only a guess, so it is bound only where the backend would refuse a wrong one."""
        outlet = self._frame.outlets[name]
        in_place = tensor.size > 0 and not obstacle(tensor, None) and as_declared(outlet.spec, tensor.shape)
        return in_place or outlet.place is not Place.BACKEND

    def _plain_run(self, outputs: Iterable[str], out: dict[str, Tensor] | None) -> TensorMap:
        return self._binder.execute(self._binder.prepare(self._inputs, outputs, out, self._location, None, False))

    def _build(self, own: dict[str, Tensor]) -> None:
        """Make the frame, with the results going to the caller's memory and to `own`."""
        values, targets = gather(self._binder.backend, self._inputs, []), self._given_targets | own
        values |= {name: self._values[name] for name in self._resident}  # arrays, so that they can move to the new slab
        plan = self._binder.planner.plan(values, targets, self._wanted, self._location, False, fixed=True)
        frame = self._lane.alone(self._lane.private_frame, plan)
        previous, self._retire = self._retire, weakref.finalize(self, self._lane.retire, frame)
        if previous:
            previous()
        resident = (self._copied & frame.staged.keys()).difference(plan.aliases.values(), plan.converting)
        for name in resident:
            copy(frame.staged[name], values[name])
            self._inputs[name] = frame.staged[name]
            values[name] = frame.staged[name].numpy()
        produced = self._lane.alone(lambda new: self._lane.pin(new, values, targets, resident), frame)
        self._frame, self._values, self._targets, self._resident = frame, values, targets, resident
        self._outputs.clear()
        pending = []
        for name in self._wanted:
            outlet = frame.outlets[name]
            in_slab = outlet.place is Place.SLAB and outlet.layout is NCHW and outlet.destination is not GPU
            if name in targets or in_slab:
                self._outputs[name] = targets[name] if name in targets else produced[name]
            if outlet.place is not Place.TARGET and (name in targets or not in_slab):
                pending.append(name)
        self._undelivered = tuple(pending)

    def run(self, stream: Any = None) -> TensorMap:
        """Run on what `inputs` holds now, and return `outputs`. It waits as `Engine.run` does."""
        try:
            self._lane.alone(self._execute, stream)
        except EngineError:
            if not (self._binder.backend.repeatable and self._frame.plan.presumes):
                raise
            self._guess_again()
        return self._maps[1]

    def _execute(self, stream: Any) -> None:
        frame, values = self._frame, self._values
        if self._lane.closed:
            raise closed_error()
        if stream is not None or frame.plan.converting:
            values = frame.plan.convert(values, stream, self._binder.backend.device)
        produced = frame.execute(values, self._targets, stream)
        if self._undelivered:
            self._hand_over(frame.deliver(self._undelivered, produced, self._targets, stream))

    def _hand_over(self, results: Mapping[str, Tensor]) -> None:
        """An output keeps its memory for as long as it keeps its shape."""
        for name, tensor in results.items():
            held = self._outputs.get(name)
            if held is None or held.shape != tensor.shape:
                self._outputs[name] = tensor
            elif held is not tensor:
                copy(held, tensor)

    def _guess_again(self) -> None:
        """Run with outputs that the backend allocates. If that works, stop binding those whose shape was wrong."""
        results = self._plain_run(self._wanted, self._given_targets)
        wrong = [name for name in self._guessed if results[name].shape != self._outputs[name].shape] or self._guessed
        self._guessed = [name for name in self._guessed if name not in wrong]
        outputs = self._outputs.copy()
        self._build({name: tensor for name, tensor in self._targets.items() if name not in wrong})
        self._outputs.update(outputs)
        self._hand_over({name: results[name] for name in self._wanted if name not in self._given_targets})
