"""`engine-io diff`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from engine_io.cli.options import Comparing, Json, Unfolded
from engine_io.cli.output import print_json
from engine_io.debug.show import show
from engine_io.ops.files import load_tensors


def command(
    a: Annotated[Path, Argument(metavar="A", help="A file of tensors.")],
    b: Annotated[Path, Argument(metavar="B", help="The reference that it is held against.")],
    comparing: Comparing,
    unfolded: Unfolded = False,
    as_json: Json = False,
) -> None:
    """Compare two files of tensors, name by name. The exit status is 1 if they differ.

    Floats pass where |a - b| <= atol + rtol * |b|, and integers only where they are equal.
    """
    mine, theirs = dict(load_tensors(a)), dict(load_tensors(b))
    if len(mine) == len(theirs) == 1:  # a .npy file holds no name of its own
        if b.suffix.lower() == ".npy":
            theirs = dict(zip(mine, theirs.values(), strict=True))
        elif a.suffix.lower() == ".npy":
            mine = dict(zip(theirs, mine.values(), strict=True))
    comparison = comparing.compare(mine, theirs)
    if as_json:
        print_json(comparison.data())
    else:
        show(comparison, f"a: {a}, b: {b}", fold=not unfolded)
    raise Exit(0 if comparison.ok else 1)
