"""`engine-io inspect`."""

from engine_io.cli.options import Json, Loading, Model, Unfolded
from engine_io.cli.output import hint_at_tensorrt, print_json
from engine_io.debug.interface import engine_data
from engine_io.debug.show import show


def command(*, model: Model, unfolded: Unfolded = False, as_json: Json = False, loading: Loading) -> None:
    """Show a model's inputs and outputs, and a plan's profiles, formats and device memory."""
    with loading.load(model) as engine:
        if as_json:
            print_json(engine_data(engine))
        else:
            show(engine, str(model), fold=not unfolded)
        hint_at_tensorrt(engine, loading)
