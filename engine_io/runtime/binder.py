"""The one binder: check a feed, plan it, convert, run on a lane, hand back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from engine_io.errors import ArgumentError, EngineError, quoted
from engine_io.runtime.backend import Backend
from engine_io.runtime.closing import closed_error
from engine_io.runtime.execution.lanes import Lanes
from engine_io.runtime.planning.cache import PlanCache
from engine_io.runtime.planning.feed import Value, gather, gather_shape_values, gather_targets
from engine_io.runtime.planning.plan import Job, Plan
from engine_io.runtime.planning.planner import Planner
from engine_io.tensor.map import TensorMap, deferred_map
from engine_io.tensor.tensor import Tensor
from engine_io.types.location import Location


class Binder:
    """Runs feeds on a backend, from any number of threads."""

    def __init__(self, backend: Backend, lanes: int, graphs: bool, check_dims: bool) -> None:
        self.backend = backend
        self.planner = Planner(backend, check_dims)
        self.lanes = Lanes(backend, lanes, graphs)
        self._cache = PlanCache(self.planner)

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
            plan = self._cache.plans.get(key) or self._cache.of_family(key, parts)
        except TypeError:
            raise ArgumentError(f"expected names, got outputs={quoted(outputs)}, location={quoted(location)}") from None
        if not plan:
            if self._cache.closed:
                raise closed_error()
            plan = self.planner.plan(values, targets, outputs, location, cast, key)
            self._cache.add(plan)
        return plan, values, targets, stream

    def execute(self, job: Job) -> TensorMap:
        """Convert the inputs, run, and hand back outputs that the caller owns."""
        plan, values, targets, stream = job
        if stream is not None or plan.converting:
            values = plan.convert(values, stream, self.backend.device)
            job = plan, values, targets, stream
        if plan.direct:
            result = deferred_map(plan.direct, self.backend.run_arrays(plan.wanted, values))  # type: ignore[misc,arg-type]
        else:
            lane = self.lanes.first
            if lane.busy:
                lane = self.lanes.free()
            try:
                result = lane.alone(lane.run, job)
            except EngineError:
                if not (self.backend.repeatable and plan.presumes):
                    raise
                return self._without_presuming(plan, values, targets)
        if plan.runs_to_guess:
            self._learn(plan, result)
        return result

    def _learn(self, plan: Plan, result: TensorMap) -> None:
        """Once a plan has proved common, bind its small outputs in advance, at the shapes that they have now."""
        plan.runs_to_guess = left = max(0, plan.runs_to_guess - 1)
        if not left:
            seen = {name: tensor.shape for name, tensor in result.items() if name not in plan.targets}
            if guesses := self.planner.guesses(plan, seen):
                self._cache.add(replace(plan, guesses=guesses, direct=None))

    def _without_presuming(self, plan: Plan, values: dict[str, Value], targets: dict[str, Tensor]) -> TensorMap:
        """Run again with outputs that the backend allocates. If that works, a presumed shape was wrong."""
        detoured = {name: each._replace(detour="the model misstates its shape") for name, each in plan.targets.items()}
        cautious = replace(plan, guesses={}, targets=detoured, runs_to_guess=0)
        lane = self.lanes.free()
        result = lane.alone(lane.run, (cautious, values, targets, None))
        if plan.guesses:
            wrong = [name for name, shape in plan.guesses.items() if result[name].shape != shape]
            self.planner.unguessable.update(wrong or plan.guesses)
            self._cache.clear()
        else:
            self._cache.add(cautious)
        return result

    def close(self) -> None:
        self._cache.close()
        self.lanes.close()
