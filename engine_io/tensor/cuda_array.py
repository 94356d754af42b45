"""A Tensor's side of `__cuda_array_interface__`, version 3."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from engine_io.memory.pool import UNKNOWN
from engine_io.memory.stream import LEGACY, Stream
from engine_io.tensor.ordering import order, share
from engine_io.types.location import GPU

if TYPE_CHECKING:
    from engine_io.tensor.tensor import Tensor


def describe(tensor: Tensor) -> dict[str, Any]:
    """The interface's dict. The data is ready on the stream that it names."""
    if tensor.location is not GPU or not tensor.dtype.in_numpy:  # an AttributeError sends consumers on to DLPack
        raise AttributeError(f"__cuda_array_interface__ is for GPU tensors of NumPy's own types, not {tensor}")
    legacy = Stream.of(None, tensor.device)
    order(legacy, [tensor], legacy)
    share(tensor, UNKNOWN)
    dtype = tensor.dtype.numpy
    return {
        "version": 3,
        "shape": tensor.shape,
        "typestr": dtype.str,
        "data": (tensor.ptr if tensor.size else 0, tensor.readonly),
        "strides": None if tensor.contiguous else tuple(stride * dtype.itemsize for stride in tensor.strides),
        "stream": LEGACY,
    }
