"""Saying what a plan does with each tensor, and why."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine_io.ops.values import PYTHON_VALUES
from engine_io.runtime.execution.outputs import Outlet, Place
from engine_io.runtime.planning.feed import Value
from engine_io.runtime.planning.inputs import obstacle
from engine_io.runtime.planning.plan import Plan
from engine_io.types.layout import NCHW
from engine_io.types.location import GPU


@dataclass(frozen=True)
class Treatment:
    """One thing that a run does with a tensor. A tensor that is converted has a row for each step."""

    name: str
    role: str
    """"input" or "output"."""
    action: str
    """"in place", "staged", "cast", "re-laid", "moved" or "allocated"."""
    reason: str


def explain(
    plan: Plan, feed: Mapping[str, Any], values: dict[str, Value], outlets: dict[str, Outlet], device: int | None
) -> list[Treatment]:
    rows = []
    for name, value in values.items():
        if isinstance(feed[name], PYTHON_VALUES):
            rows.append(Treatment(name, "input", "cast", "Python numbers are made into an array of the engine's type"))
        rows += [Treatment(name, "input", *row) for row in _input(plan, name, value, device)]
    return rows + [Treatment(n, "output", *row) for n in plan.wanted for row in _output(plan, outlets[n], device)]


def _input(plan: Plan, name: str, value: Value, device: int | None) -> list[tuple[str, str]]:
    if name in plan.shape_values:
        return [("staged", "its values decide shapes, so the engine reads them on the host")]
    route = plan.routes[name]
    rows = [(step.action, step.reason) for step in route.steps if step.action]
    if route.staged and not plan.direct:
        why = "it is small" if device is None else obstacle(value, device) or "it is empty"
        return [*rows, ("staged", f"{why}, so it is copied into a slab that stays bound")]
    if rows:
        return rows
    if reason := obstacle(value, device):
        return [("staged", reason)]
    return [("in place", "it is state" if name in plan.state.values() else "the engine can read it where it is")]


def _output(plan: Plan, outlet: Outlet, device: int | None) -> list[tuple[str, str]]:
    target = plan.targets.get(outlet.spec.name)
    action = "in place" if outlet.place is Place.TARGET else "staged" if outlet.place is Place.SLAB else "allocated"
    rows = [(action, f"the engine writes it to {outlet.place.value}")]
    if outlet.place is Place.TARGET:
        return rows
    if outlet.layout is not NCHW:
        rows.append(("re-laid", f"the engine writes {outlet.layout}"))
    if target:
        rows.append(("moved", f"it is copied to out=, because {target.detour or 'its shape depends on the data'}"))
    elif outlet.place is not Place.SLAB and (outlet.destination is GPU) != (device is not None):
        rows.append(("moved", f"the results go to {outlet.destination} memory"))
    return rows
