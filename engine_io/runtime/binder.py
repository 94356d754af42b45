"""The one binder: check a feed, plan it, convert, run on a lane, hand back."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from engine_io.errors import ArgumentError, EngineError, quoted
from engine_io.runtime.backend import Backend
from engine_io.runtime.family import Family
from engine_io.runtime.feed import Value, gather, gather_shape_values, gather_targets
from engine_io.runtime.lane import MOST_PLANS, Lanes, closed_error
from engine_io.runtime.plan import Plan
from engine_io.runtime.planner import Planner
from engine_io.tensor.map import TensorMap, deferred_map
from engine_io.tensor.tensor import Tensor
from engine_io.types.location import Location

_T = TypeVar("_T")
Key = tuple[Any, ...]
Job = tuple[Key, Plan, dict[str, Value], dict[str, Tensor], Any]
"""A run that has passed its checks: the arguments of `Binder.execute`."""


class Binder:
    """Runs feeds on a backend, from any number of threads."""

    def __init__(self, backend: Backend, lanes: int, graphs: bool, check_dims: bool) -> None:
        self.backend = backend
        self.planner = Planner(backend, check_dims)
        self.lanes = Lanes(backend, lanes, graphs)
        self._plans: dict[Key, Plan] = {}
        self._families: dict[Key, Family] = {}
        self._planning = threading.RLock()
        self._closed = False

    def prepare(
        self, feed: Any, outputs: Iterable[str] | None, out: Any, location: Location | str, stream: Any, cast: bool
    ) -> Job:
        """Read a run's arguments, and find their plan. A feed like an earlier one has passed the checks already."""
        if outputs is not None:
            outputs = (outputs,) if isinstance(outputs, str) or not isinstance(outputs, Iterable) else tuple(outputs)
        parts: list[Any] = [outputs, location, cast]
        values = gather(self.backend, feed, parts)
        if self.planner.by_value:
            gather_shape_values(self.backend, self.planner.by_value, values, parts, stream)
        targets = {} if out is None else gather_targets(self.backend, out, values, parts)
        key = tuple(parts)
        try:
            plan = self._plans.get(key)
        except TypeError:
            raise ArgumentError(f"expected names, got outputs={quoted(outputs)}, location={quoted(location)}") from None
        if plan:
            return key, plan, values, targets, stream
        kind = family = None
        if out is None and self.backend.device is None:
            extents = [extent for shape in key[4::3] for extent in shape]
            parts[4::3] = map(len, key[4::3])
            family = self._families.get(kind := tuple(parts))
            plan = family.plan_for(extents) if family else None
        if not plan:
            if self._closed:
                raise closed_error()
            plan = self.planner.plan(values, targets, outputs, location, cast)
            if family:
                plan.runs_to_guess = min(1, plan.runs_to_guess)
            elif kind and plan.direct and not plan.converting:
                relative = replace(plan, runs_to_guess=0)
                self._remember(self._families, kind, Family(relative, self.backend.inputs, self.planner.check_dims))
            self._remember(self._plans, key, plan)
        return key, plan, values, targets, stream

    def execute(
        self, key: Key, plan: Plan, values: dict[str, Value], targets: dict[str, Tensor], stream: Any
    ) -> TensorMap:
        """Run a job."""
        if stream is not None or plan.converting:
            values = plan.convert(values, stream, self.backend.device)
        if plan.direct:
            result = deferred_map(plan.direct, self.backend.run_arrays(plan.wanted, values))  # type: ignore[misc,arg-type]
        else:
            lane = self.lanes.first
            if lane.busy:
                lane = self.lanes.free()
            try:
                result = lane.alone(lane.run, plan, values, targets, stream)
            except EngineError:
                if not (self.backend.repeatable and plan.presumes):
                    raise
                return self._without_presuming(key, plan, values, targets)
        if plan.runs_to_guess:
            self._learn(key, plan, result)
        return result

    def _learn(self, key: Key, plan: Plan, result: TensorMap) -> None:
        """Once a plan has proved common, bind its small outputs in advance, at the shapes that they have now."""
        plan.runs_to_guess = left = max(0, plan.runs_to_guess - 1)
        if not left:
            seen = {name: tensor.shape for name, tensor in result.items() if name not in plan.targets}
            if guesses := self.planner.guesses(plan, seen):
                self._remember(self._plans, key, replace(plan, guesses=guesses, direct=None))

    def _without_presuming(
        self, key: Key, plan: Plan, values: dict[str, Value], targets: dict[str, Tensor]
    ) -> TensorMap:
        """Run again with outputs that the backend allocates. If that works, a presumed shape was wrong."""
        detoured = {name: each._replace(detour="the model misstates its shape") for name, each in plan.targets.items()}
        cautious = replace(plan, guesses={}, targets=detoured, runs_to_guess=0)
        lane = self.lanes.free()
        result = lane.alone(lane.run, cautious, values, targets, None)
        if plan.guesses:
            wrong = [name for name, shape in plan.guesses.items() if result[name].shape != shape]
            self.planner.unguessable.update(wrong or plan.guesses)
            self._forget()
        else:
            self._remember(self._plans, key, cautious)
        return result

    def _remember(self, cache: dict[Key, _T], key: Key, value: _T) -> None:
        with self._planning:
            if len(cache) >= MOST_PLANS:
                del cache[next(iter(cache))]
            if not self._closed:
                cache[key] = value

    def _forget(self) -> None:
        with self._planning:
            self._plans.clear()
            self._families.clear()

    def close(self) -> None:
        self._closed = True
        self._forget()
        self.lanes.close()
