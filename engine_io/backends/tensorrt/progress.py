"""Following a build, and stopping it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Progress = Callable[[str, float], object]
"""Is given the name of a build's present phase, and how much of the whole build is done, from 0 to 1."""


class Watcher:
    """Turns TensorRT's nested phases into one figure that never falls."""

    def __init__(self, report: Progress | None) -> None:
        self.stopped = False
        self.error: BaseException | None = None
        """What `report` raised, which stops the build."""
        self._report = report
        self._phases: dict[str, list[int]] = {}  # outermost first: steps done, and steps in all
        self._done = 0.0

    def monitor(self, module: Any) -> Any:
        """An `IProgressMonitor` that feeds this."""
        watcher, phases = self, self._phases

        class Monitor(module.IProgressMonitor):  # type: ignore[misc]
            def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
                phases[phase] = [0, max(steps, 1)]

            def step_complete(self, phase: str, step: int) -> bool:
                if phase in phases:
                    phases[phase][0] = step + 1
                    watcher._advance(phase)
                return not watcher.stopped

            def phase_finish(self, phase: str) -> None:
                phases.pop(phase, None)

        self._monitor = Monitor()  # TensorRT is only lent it
        return self._monitor

    def _advance(self, phase: str) -> None:
        done = 0.0
        for finished, steps in reversed(self._phases.values()):
            done = min(1.0, (finished + done) / steps)
        self._done = max(self._done, done)
        if self._report and not self.stopped:
            try:
                self._report(phase, self._done)
            except BaseException as error:  # the bindings would print it and carry on
                self.error, self.stopped = error, True
