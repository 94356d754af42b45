"""`engine-io triton`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from engine_io.cli.options import Loading
from engine_io.cli.serve import Context, MaxBatch, Name, Served, Slots, language_options
from engine_io.errors import printable


def command(
    model: Served,
    loading: Loading,
    output: Annotated[Path, Option("--output", "-o", metavar="FOLDER", help="The repository, new or existing.")],
    name: Name = None,
    max_batch: MaxBatch = 0,
    slots: Slots = None,
    context: Context = None,
    streaming: Annotated[
        bool, Option(help="For a language model: stream over gRPC, or else answer whole, over HTTP too.")
    ] = True,
) -> None:
    """Add a model to a Triton model repository: a copy of its files, a config.pbtxt and a model.py."""
    from engine_io.integrations.triton import write_repository

    options = loading.keywords() | language_options(model, slots, context, max_batch)
    folder = write_repository(
        model, output, name, max_batch=max_batch, streaming=streaming, cast=loading.cast, **options
    )
    print(f"Wrote {printable(str(folder))}")
