"""What is learnt from a feed's names, types, shapes and places. It is worked out once, and serves every such feed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from engine_io.errors import EngineIOError, naming
from engine_io.memory.address import Array
from engine_io.runtime.planning.feed import Key, Value, wait_for
from engine_io.runtime.planning.inputs import Route, Step
from engine_io.tensor.map import NamedArrays
from engine_io.tensor.tensor import Tensor
from engine_io.types.location import Location
from engine_io.types.sizes import Shape

MOST_PLANS = 256
RUNS_BEFORE_A_GUESS = 8  # about where fixing a host plan's memory has paid for itself


class Target(NamedTuple):
    """Memory of the caller's for an output."""

    shape: Shape
    location: Location
    device: int
    detour: str
    """Why the engine cannot write it where it is; "" if it can."""


@dataclass(eq=False, slots=True)
class Plan:
    """How to run feeds of one signature."""

    key: Key
    profile: int
    shapes: dict[str, Shape]
    """The logical shape of each input."""
    shape_values: dict[str, Array]
    wanted: tuple[str, ...]
    location: Location
    """Where the results go, apart from those in `targets`."""
    targets: dict[str, Target]
    state: dict[str, str]
    """The input behind each target that is also one."""
    aliases: dict[str, str]
    """The input whose memory the engine writes, for each output that has one."""
    small: int
    direct: NamedArrays | None
    """If the runtime's own call on arrays serves, with nothing bound, what reads its results."""
    waits_for_stream: bool
    """Whether the host reads memory that the caller's stream may be writing. Any array may be pinned."""
    guesses: dict[str, Shape] = field(default_factory=dict)
    """Output shapes, seen in an earlier run, that the backend does not compute."""
    runs_to_guess: int = 0
    routes: dict[str, Route] = field(default_factory=dict)
    converting: dict[str, list[Step]] = field(default_factory=dict)
    """The steps of the routes that have any."""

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


Job = tuple[Plan, dict[str, Value], dict[str, Tensor], Any]
"""A run that has passed its checks: its plan, its inputs, the memory that `out=` names, and the caller's stream."""
