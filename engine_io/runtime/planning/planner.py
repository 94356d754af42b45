"""Checking a feed against a backend, and planning its run."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from engine_io.errors import EngineIOError, naming
from engine_io.limits import MAX_BYTES
from engine_io.memory.address import Array
from engine_io.ops.values import values_of
from engine_io.runtime.backend import Backend
from engine_io.runtime.planning import checks
from engine_io.runtime.planning.checks import Given
from engine_io.runtime.planning.feed import Key, Value
from engine_io.runtime.planning.inputs import obstacle, recast, require_in_place, route
from engine_io.runtime.planning.plan import RUNS_BEFORE_A_GUESS, Plan, Target
from engine_io.runtime.planning.state import Sharing, shared_memory
from engine_io.tensor.map import NamedArrays
from engine_io.tensor.tensor import Tensor
from engine_io.types.layout import NCHW
from engine_io.types.location import CPU, GPU, Location
from engine_io.types.sizes import Shape

# Up to here, copying a tensor through a slab at a fixed address costs less than binding it anew.
_SMALL_ON_HOST = 2**15
_SMALL_ON_DEVICE = 2**24


class Planner:
    """Checks feeds against one backend, and plans them."""

    def __init__(self, backend: Backend, check_dims: bool) -> None:
        self.backend = backend
        self.check_dims = check_dims
        self._profiles = max((len(spec.layouts) for spec in backend.inputs.values()), default=1)
        self._aliases = {name: spec.alias for name, spec in backend.outputs.items() if spec.alias is not None}
        on_device = backend.device is not None
        self._small = _SMALL_ON_DEVICE if on_device else _SMALL_ON_HOST
        # The runtime's call on arrays lacks ml_dtypes' types, and may hand back an input's own memory.
        specs = [*backend.inputs.values(), *backend.outputs.values()]
        self._must_bind = {spec.name for spec in specs if spec.alias or not spec.dtype.in_numpy}
        self.by_value = [name for name, spec in backend.inputs.items() if on_device and spec.location is not GPU]
        """The inputs that a GPU engine reads on the host."""
        self.unguessable: set[str] = set()

    def check(
        self, given: Mapping[str, Given], values: Mapping[str, Array], cast: bool
    ) -> tuple[int, dict[str, Shape]]:
        """The profile and the logical shapes of a feed that fits."""
        specs = self.backend.inputs
        for name, each in given.items():
            checks.check_dtype(specs[name], each, cast)
        profile, shapes = checks.choose_profile(specs, self._profiles, given, values)
        if self.check_dims:
            checks.check_dims(specs, shapes)
        return profile, shapes

    def plan(
        self,
        values: dict[str, Value],
        targets: dict[str, Tensor],
        outputs: tuple[str, ...] | None,
        location: Location | str,
        cast: bool,
        key: Key = (),
        fixed: bool = False,
    ) -> Plan:
        """Check a run and plan it. A `fixed` plan is for memory that never moves: on the host nothing need be staged,
        and for a GPU everything from the host can be."""
        backend, device, specs = self.backend, self.backend.device, self.backend.inputs
        checks.check_names(specs, values)
        wanted, location = checks.wanted_outputs(backend.outputs, outputs, targets), Location.of(location)
        given = {name: Given.of(name, value) for name, value in values.items()}
        shape_values = {name: self._shape_value(name, values[name], given[name], cast) for name in self.by_value}
        profile, shapes = self.check(given, shape_values, cast)
        sharing = shared_memory(values, targets) if targets else ()
        for output, name in sharing:
            require_in_place(specs[name], output, values[name], given[name], specs[name].layouts[profile], device)
        binds = targets or fixed or location is not CPU or not self._must_bind.isdisjoint([*values, *wanted])
        plan = Plan(
            key=key,
            profile=profile,
            shapes=shapes,
            shape_values=shape_values,
            wanted=wanted,
            location=location,
            targets={name: self._target(name, target, profile, sharing) for name, target in targets.items()},
            state=dict(sharing),
            aliases={output: name for output, name in self._aliases.items() if name in values},
            small=self._small if not fixed else 0 if device is None else MAX_BYTES,
            direct=NamedArrays(wanted) if backend.run_arrays and not binds else None,
            waits_for_stream=device is None or any(each.location is not GPU for each in given.values()),
            runs_to_guess=RUNS_BEFORE_A_GUESS if backend.repeatable and not (sharing or fixed) else 0,
        )
        self._route(plan, values, given)
        return plan

    def _route(self, plan: Plan, values: dict[str, Value], given: dict[str, Given]) -> None:
        """State is never staged. An aliased output that is not state lands in a copy of its input, and that copy is
        staged only if the output goes back to the host."""
        overwritten, unstaged = set(), set(plan.state.values())
        for output, name in plan.aliases.items():
            target = plan.targets.get(output)
            if target is None or target.detour:
                overwritten.add(name)
                if output in plan.wanted and (target or plan).location is GPU:
                    unstaged.add(name)
        for name, value in values.items():
            if name not in plan.shape_values:
                spec, small = self.backend.inputs[name], 0 if name in unstaged else plan.small
                layout, device = spec.layouts[plan.profile], self.backend.device
                plan.routes[name] = each = route(spec, value, given[name], layout, device, small, name in overwritten)
                if each.steps:
                    plan.converting[name] = each.steps

    def _shape_value(self, name: str, value: Value, given: Given, cast: bool) -> Array:
        spec = self.backend.inputs[name]
        checks.check_dtype(spec, given, cast)
        try:
            return values_of(recast(spec.dtype, value, None))
        except EngineIOError as error:
            raise naming(error, "input", name) from None

    def _target(self, name: str, target: Tensor, profile: int, sharing: Sharing) -> Target:
        spec = self.backend.outputs[name]
        layout = spec.layouts[profile]
        shape = checks.check_target(spec, Given.of(name, target), layout)
        sources = [source for output, source in sharing if output == name]
        if layout is not NCHW and target.layout is not layout:
            detour = f"it is {target.layout or NCHW}, and the engine writes {layout}"
        elif sources and (len(sources) > 1 or not self.backend.updates_in_place(sources[0], name)):
            detour = "the engine may still be reading that input as it writes this output"
        elif spec.alias and not sources:
            detour = "the engine writes it over a copy of its input"
        else:
            detour = obstacle(target, self.backend.device) if target.size else "it is empty"
        return Target(shape, target.location, target.device, detour)

    def guesses(self, plan: Plan, seen: Mapping[str, Shape]) -> dict[str, Shape]:
        """Of the output shapes that a run gave, those worth binding in advance."""
        guesses = {
            name: shape
            for name, shape in seen.items()
            if name not in self.unguessable and self.backend.outputs[name].dtype.nbytes(prod(shape)) <= plan.small
        }
        all_small = len(guesses) == len(seen) and all(each.staged for each in plan.routes.values())
        return guesses if all_small or not plan.direct else {}
