"""Feeds that differ only in their extents, so that a shape which is seen once is not planned at all."""

from __future__ import annotations

from collections.abc import Mapping
from operator import itemgetter

from engine_io.runtime.checks import UNNAMED
from engine_io.runtime.plan import RUNS_BEFORE_A_GUESS, Plan
from engine_io.types.spec import TensorSpec

_MOST_COUNTED = 512


class Family:
    """A direct plan binds nothing, so it serves any feed of the same names, types and ranks that keeps its fixed axes
    and whose named axes agree. Extents are those of all inputs, end to end."""

    def __init__(self, plan: Plan, specs: Mapping[str, TensorSpec], check_dims: bool) -> None:
        self._plan = plan
        self._checked = [extent for shape in plan.shapes.values() for extent in shape]
        self._sightings: dict[tuple[int, ...], int] = {}
        # Where to find the value that each extent must have: in the checked feed, at an earlier axis, or in itself.
        sources: list[int] = []
        first: dict[str | None, int] = {}
        for name, shape in plan.shapes.items():
            spec = specs[name]
            for axis in range(len(shape)):
                at, dim = len(sources), spec.dims[axis] if spec.shape and check_dims else None
                if spec.shape and spec.shape[axis] >= 0:
                    sources.append(len(self._checked) + at)
                else:
                    sources.append(at if dim in UNNAMED else first.setdefault(dim, at))
        self._required = itemgetter(*sources) if len(sources) > 1 else lambda both: tuple(both[at] for at in sources)

    def plan_for(self, extents: list[int]) -> Plan | None:
        """The family's plan; or `None` if the feed does not fit, or has become common enough for a plan of its own."""
        key, sightings = tuple(extents), self._sightings
        if self._required(extents + self._checked) != key:
            return None
        if len(sightings) > _MOST_COUNTED:
            sightings.clear()
        sightings[key] = seen = sightings.pop(key, 0) + 1
        return self._plan if seen % RUNS_BEFORE_A_GUESS else None
