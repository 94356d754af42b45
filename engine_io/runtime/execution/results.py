"""Small results, which become arrays or Tensors only when they are asked for."""

from __future__ import annotations

import numpy as np

from engine_io.memory.address import Array, address_of
from engine_io.tensor.tensor import Tensor

_ndarray = np.ndarray


class SlabCopy:
    """Reads a copy of `source`: the one tensor in `staged`, or else the bytes in which they all lie."""

    def __init__(self, staged: dict[str, Tensor], source: Tensor) -> None:
        self._lone = len(staged) == 1
        self._fields = []
        for name, tensor in staged.items():
            blank = Tensor("cpu", tensor.dtype, tensor.shape, tensor.ptr)  # which keeps no slab alive
            self._fields.append((name, blank, blank.dtype.numpy, blank.ptr - source.ptr if blank.size else 0))

    def arrays(self, block: Array) -> dict[str, Array]:
        if self._lone:
            return {self._fields[0][0]: block.view()}
        return {name: _ndarray(blank.shape, dtype, block, offset) for name, blank, dtype, offset in self._fields}

    def tensors(self, block: Array) -> dict[str, Tensor]:
        tensors, start = {}, address_of(block)
        for name, blank, dtype, offset in self._fields:
            tensors[name] = tensor = blank._view(blank.shape, blank.strides, 0, True)
            tensor._ptr, tensor._owner = start + offset, block
            tensor._array = block if self._lone else _ndarray(blank.shape, dtype, block, offset)
        return tensors
