"""Small results, which become arrays or Tensors only when they are asked for."""

from __future__ import annotations

import numpy as np

from engine_io.memory.address import Array, address_of
from engine_io.tensor.tensor import Tensor


class SlabCopy:
    """Reads a copy of the bytes from address `start` on, where the contiguous host tensors `staged` lie."""

    def __init__(self, staged: dict[str, Tensor], start: int) -> None:
        self._fields = []
        for name, tensor in staged.items():
            blank = Tensor("cpu", tensor.dtype, tensor.shape, tensor.ptr)  # which keeps no slab alive
            self._fields.append((name, blank, blank.shape, blank.dtype.numpy, blank.ptr - start if blank.size else 0))

    def arrays(self, block: Array) -> dict[str, Array]:
        return {name: np.ndarray(shape, dtype, block, offset) for name, _, shape, dtype, offset in self._fields}

    def tensors(self, block: Array) -> dict[str, Tensor]:
        tensors, start = {}, address_of(block)
        for name, blank, shape, dtype, offset in self._fields:
            tensors[name] = tensor = blank._view(shape, blank.strides, 0, True)
            tensor._ptr, tensor._owner, tensor._array = start + offset, block, np.ndarray(shape, dtype, block, offset)
        return tensors
