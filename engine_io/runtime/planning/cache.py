"""The plans of the feeds that an engine has seen."""

from __future__ import annotations

import threading
from dataclasses import replace
from typing import TypeVar

from engine_io.runtime.planning.family import Family
from engine_io.runtime.planning.feed import SHAPES, Key
from engine_io.runtime.planning.plan import MOST_PLANS, Plan
from engine_io.runtime.planning.planner import Planner

_T = TypeVar("_T")


class PlanCache:
    """Any thread may read it with no lock. It holds the latest plans, and none once it is closed."""

    def __init__(self, planner: Planner) -> None:
        self.plans: dict[Key, Plan] = {}
        self.closed = False
        self._planner = planner
        self._families: dict[Key, Family] = {}
        self._lock = threading.RLock()

    def of_family(self, key: Key, parts: list[object]) -> Plan | None:
        """The plan of earlier feeds that differ from `key` in their extents alone, if it serves. `parts` is the key as
        a list, which this uses up."""
        del parts[SHAPES]
        family = self._families.get(tuple(parts))
        return family.plan_for(key[SHAPES]) if family else None

    def add(self, plan: Plan) -> None:
        """Keep `plan`, in the place of any other for its key."""
        if plan.direct and not plan.converting:
            parts = [*plan.key]
            del parts[SHAPES]
            if (kind := tuple(parts)) in self._families:  # which has counted this feed's runs
                plan.runs_to_guess = min(1, plan.runs_to_guess)
            else:
                specs = [self._planner.backend.inputs[name] for name in plan.shapes]
                self._keep(
                    self._families, kind, Family(replace(plan, runs_to_guess=0), specs, self._planner.check_dims)
                )
        self._keep(self.plans, plan.key, plan)

    def clear(self) -> None:
        with self._lock:
            self.plans.clear()
            self._families.clear()

    def close(self) -> None:
        self.closed = True
        self.clear()

    def _keep(self, table: dict[Key, _T], key: Key, value: _T) -> None:
        with self._lock:
            if len(table) >= MOST_PLANS:
                del table[next(iter(table))]
            if not self.closed:
                table[key] = value
