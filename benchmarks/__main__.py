"""`python -m benchmarks [TOPIC...]` runs the benchmarks, and rewrites their tables in docs/benchmarks/."""

from __future__ import annotations

import importlib
import inspect
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.timing import Row

HERE = Path(__file__).parent
SCALES = {
    "s": [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")],
    "B": [(1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")],
}


def figure(value: float, unit: str) -> str:
    scale, name = next((step for step in SCALES.get(unit, []) if value >= step[0]), (1, unit))
    return f"{float(f'{value / scale:.3g}'):g} {name}"


def line(row: Row) -> str:
    ratio = row.ours / row.theirs
    goal = "" if row.goal is None else f"{row.goal:.3g}, {'met' if ratio <= row.goal else '**missed**'}"
    cells = [row.work, row.peer, figure(row.ours, row.unit), figure(row.theirs, row.unit), f"{ratio:.3g}", goal]
    return f"| {' | '.join(cells)} |"


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, CPython {platform.python_version()}"


def run(topic: str) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    module = importlib.import_module(f"benchmarks.{topic}")
    page = [f"# Benchmark: {topic}", "", inspect.getdoc(module) or "", ""]
    page += [f"Written by `python -m benchmarks {topic}` on {machine()}. A lower ratio is better.", ""]
    page += ["| work | peer | ours | theirs | ours / theirs | goal |", "| --- | --- | ---: | ---: | ---: | --- |"]
    for row in module.rows():
        page.append(line(row))
        print(page[-1], flush=True)
    target = HERE.parent / "docs" / "benchmarks" / f"{topic}.md"
    target.parent.mkdir(exist_ok=True)
    target.write_text("\n".join(page) + "\n", encoding="utf-8")


if __name__ == "__main__":
    topics = sys.argv[1:] or [p.stem for p in sorted(HERE.glob("*.py")) if "\ndef rows(" in p.read_text("utf-8")]
    if len(topics) == 1:
        run(topics[0])
    else:  # a process each, so that one topic's threads and heap do not slow the next
        sys.exit(max(subprocess.call([sys.executable, "-m", "benchmarks", topic]) for topic in topics))
