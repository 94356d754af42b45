"""Tensors for clients, who know nothing of layouts or of the narrowest types."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from engine_io.errors import DTypeError, ShapeError
from engine_io.ops.relayout import relayout
from engine_io.ops.values import readable
from engine_io.tensor.map import TensorMap
from engine_io.tensor.tensor import Tensor
from engine_io.types.layout import NCHW

if TYPE_CHECKING:
    from engine_io.runtime.engine import Engine


def run_linear(engine: Engine) -> Callable[..., TensorMap]:
    """`engine.run`, with each output in the shape that its spec gives, whatever format the engine writes it in."""
    if all(layout is NCHW for spec in engine.outputs.values() for layout in spec.layouts):
        return engine.run

    def run(*arguments: Any, **keywords: Any) -> TensorMap:
        outputs = engine.run(*arguments, **keywords)
        return TensorMap({name: relayout(tensor, NCHW).with_layout(None) for name, tensor in outputs.items()})

    return run


def sendable(value: Any) -> Tensor:
    """`value` as a Tensor, if the inference protocol can say what it is."""
    tensor = readable(value)
    if tensor.dtype.protocol is None:
        raise DTypeError(f"the inference protocol has no type for {tensor.dtype}; convert it with engine_io.cast")
    if tensor.layout and tensor.layout.padded:
        raise ShapeError(f'it is padded in layout {tensor.layout}; convert it with engine_io.relayout(tensor, "NCHW")')
    return tensor
