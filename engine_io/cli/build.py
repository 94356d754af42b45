"""`engine-io build`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from engine_io.cli.options import Building, Device, Plugins
from engine_io.errors import ArgumentError, printable, quoted

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30}


def command(
    model: Annotated[Path, Argument(metavar="MODEL", help="An ONNX model.")],
    output: Annotated[Path, Option("--output", "-o", metavar="PLAN", help="The plan to write.")],
    building: Building,
    workspace: Annotated[
        str | None,
        Option(
            metavar="SIZE", help="The most memory that one layer may use, such as 512M or 2G. A bare number is MiB."
        ),
    ] = None,
    plugins: Plugins = None,
    device: Device = 0,
) -> None:
    """Build a TensorRT plan from an ONNX model.

    A model with dynamic axes needs --max-shapes. On those axes, --min-shapes is 1 unless it is given.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    from engine_io.backends.tensorrt.build import build_engine
    from engine_io.backends.tensorrt.library import Library

    console = Console(stderr=True)
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reading the model", total=1)
        plan = build_engine(
            model,
            output,
            **building.keywords(),
            workspace=None if workspace is None else _parse_size(workspace),
            plugins=plugins or (),
            progress=lambda phase, done: bar.update(task, description=printable(phase), completed=done),
            device=device,
        )
    print(f"wrote {printable(str(output))}: {len(plan):,} bytes, built by {Library.for_building().label}")


def _parse_size(text: str) -> int:
    size = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]{1,19})?) *(?:([KMG])(?:I?B)?|(B))?", text.strip().upper())
    if not size:
        raise ArgumentError(f"--workspace: expected a size such as 512M or 2G, got {quoted(text)}")
    return int(float(size[1]) * _UNITS[size[2] or size[3] or "M"])
