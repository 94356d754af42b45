"""What is learnt from a feed's names, types, shapes and places. It is worked out once, and serves every such feed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from engine_io.errors import EngineIOError, naming
from engine_io.memory.address import Array
from engine_io.ops.values import values_of
from engine_io.runtime import checks
from engine_io.runtime.backend import Backend
from engine_io.runtime.checks import Given
from engine_io.runtime.feed import Value, wait_for
from engine_io.runtime.inputs import Route, Step, obstacle, recast, require_in_place, route
from engine_io.runtime.state import Sharing, shared_memory
from engine_io.tensor.tensor import Tensor
from engine_io.types.layout import NCHW
from engine_io.types.location import CPU, CPU_PINNED, GPU, Location
from engine_io.types.sizes import Shape

# Up to here, copying a tensor through a slab at a fixed address costs less than binding it anew.
_SMALL_ON_HOST = 2**15
_SMALL_ON_DEVICE = 2**24

RUNS_BEFORE_A_GUESS = 8  # about where fixing a host plan's memory has paid for itself


class Target(NamedTuple):
    """Memory of the caller's for an output."""

    shape: Shape
    location: Location
    detour: str
    """Why the engine cannot write it where it is; "" if it can."""


@dataclass(eq=False, slots=True)
class Plan:
    """How to run feeds of one signature."""

    profile: int
    shapes: dict[str, Shape]
    """The logical shape of each input."""
    shape_values: dict[str, Array]
    routes: dict[str, Route]
    wanted: tuple[str, ...]
    location: Location
    """Where the results go, apart from those in `targets`."""
    targets: dict[str, Target]
    state: dict[str, str]
    """The input behind each target that is also one."""
    aliases: dict[str, str]
    """The input whose memory the engine writes, for each output that has one."""
    small: int
    direct: bool
    """Whether the runtime's own call on arrays serves, with nothing bound."""
    waits_for_stream: bool
    """Whether the host reads memory that the caller's stream may be writing."""
    guesses: dict[str, Shape] = field(default_factory=dict)
    """Output shapes, seen in an earlier run, that the backend does not compute."""
    runs_to_guess: int = 0
    converting: dict[str, list[Step]] = field(init=False)

    def __post_init__(self) -> None:
        self.converting = {name: each.steps for name, each in self.routes.items() if each.steps}

    @property
    def presumes(self) -> bool:
        """Whether a run that changes no state binds an output at a shape that may be wrong."""
        return not self.state and bool(self.guesses or any(not target.detour for target in self.targets.values()))

    def convert(self, values: dict[str, Value], stream: Any, device: int | None) -> dict[str, Value]:
        """The values as the engine takes them."""
        if stream is not None and self.waits_for_stream:
            wait_for(stream, device, values)
        return values | {name: self.apply(name, steps, values[name], stream) for name, steps in self.converting.items()}

    @staticmethod
    def apply(name: str, steps: list[Step], value: Value, stream: Any) -> Value:
        try:
            for step in steps:
                value = step.apply(value, stream)
        except EngineIOError as error:
            raise naming(error, "input", name) from None
        return value


class Planner:
    """Checks feeds against one backend, and plans them."""

    def __init__(self, backend: Backend, check_dims: bool) -> None:
        self.backend = backend
        self.check_dims = check_dims
        self._profiles = max((len(spec.layouts) for spec in backend.inputs.values()), default=1)
        self._aliases = {name: spec.alias for name, spec in backend.outputs.items() if spec.alias is not None}
        on_device = backend.device is not None
        self._small = _SMALL_ON_DEVICE if on_device else _SMALL_ON_HOST
        self._foreign = {
            name
            for specs in (backend.inputs, backend.outputs)
            for name, spec in specs.items()
            if not spec.dtype.in_numpy
        }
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
        small = self._small if not fixed else 0 if device is None else 2**63

        sharing = shared_memory(values, targets) if targets else ()
        for output, name in sharing:
            require_in_place(specs[name], output, values[name], given[name], specs[name].layouts[profile], device)
        state = dict(sharing)
        planned = {name: self._target(name, target, profile, sharing) for name, target in targets.items()}
        # An aliased output lands in its input's memory. Unless it is state, that is a copy, and is staged only if the
        # output goes back to the host.
        aliases = {output: name for output, name in self._aliases.items() if name in values}
        overwritten = {
            name: output for output, name in aliases.items() if output not in state or planned[output].detour
        }
        routes = {}
        for name, value in values.items():
            if name not in shape_values:
                alias = overwritten.get(name)
                stays = alias in wanted and (targets[alias].location if alias in targets else location) is GPU
                limit = 0 if stays or (state and name in state.values()) else small
                routes[name] = route(
                    specs[name], value, given[name], specs[name].layouts[profile], device, limit, alias is not None
                )

        direct = (
            bool(backend.run_arrays)
            and not (targets or fixed)
            and location is CPU
            and self._foreign.isdisjoint([*values, *wanted])
        )
        waits = device is None or any(given[name].location is CPU_PINNED for name in routes)
        plan = Plan(
            profile, shapes, shape_values, routes, wanted, location, planned, state, aliases, small, direct, waits
        )
        if backend.repeatable and not (state or fixed):
            plan.runs_to_guess = RUNS_BEFORE_A_GUESS
        return plan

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
        return Target(shape, target.location, detour)

    def guesses(self, plan: Plan, seen: Mapping[str, Shape]) -> dict[str, Shape]:
        """Of the output shapes that a run gave, those worth binding in advance."""
        guesses = {
            name: shape
            for name, shape in seen.items()
            if name not in self.unguessable and self.backend.outputs[name].dtype.nbytes(prod(shape)) <= plan.small
        }
        all_small = len(guesses) == len(seen) and all(each.staged for each in plan.routes.values())
        return guesses if all_small or not plan.direct else {}
