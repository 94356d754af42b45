"""Which tensors share memory. Only addresses are looked at."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from engine_io.memory.address import Array, array_at
from engine_io.ops.values import as_bytes
from engine_io.tensor.ordering import overlap
from engine_io.tensor.tensor import Tensor

_NEIGHBOURS = 16  # enough to name a partner; with all of them, many views of one buffer would take quadratic time


def overlaps(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """For each tensor that shares bytes with others, the names of the nearest of them."""
    found: dict[str, list[str]] = {}
    spans = {name: tensor.span for name, tensor in tensors.items() if tensor.size}
    reaching: list[str] = []
    for name in sorted(spans, key=spans.__getitem__):
        reaching = [other for other in reaching if overlap(tensors[other], tensors[name])]
        for other in reaching:
            if _share(tensors[other], tensors[name]):
                found.setdefault(other, []).append(name)
                found.setdefault(name, []).append(other)
        reaching = sorted([*reaching, name], key=lambda each: spans[each][1])[-_NEIGHBOURS:]
    return found


def _share(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors whose spans meet have a byte in common. Two columns of one matrix have none."""
    try:
        return bool(np.shares_memory(_addresses(a), _addresses(b), max_work=10_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(tensor: Tensor) -> Array:
    """An array that is never read, so it may lie on a GPU."""
    tensor = as_bytes(tensor) if tensor.dtype.packed else tensor
    strides = tuple(stride * tensor.dtype.numpy.itemsize for stride in tensor.strides)
    return array_at(tensor.ptr, tensor.shape, tensor.dtype.numpy, strides, tensor.owner, readonly=False)
