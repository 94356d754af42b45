"""The TensorArray: values gathered step by step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from engine_io.errors import BoundsError, DTypeError, LimitError, ShapeError, quoted
from engine_io.limits import MAX_TENSORS
from engine_io.memory.address import Array
from engine_io.ops.copy import clone
from engine_io.ops.fill import fill
from engine_io.ops.join import join
from engine_io.ops.values import PYTHON_VALUES, python_values, readable
from engine_io.tensor.adopt import VIEWABLE, from_array
from engine_io.tensor.tensor import Tensor
from engine_io.types.dtype import DType
from engine_io.types.location import CPU
from engine_io.types.sizes import Shape, integers

Offsets = tuple[Shape, ...]
"""Sequence offsets (LoD), outermost level first. Each level cuts the next, and the last cuts a tensor's rows."""

_ndarray = np.ndarray


class TensorArray:
    """A list of tensors that owns its elements: what goes in and what comes out is copied, and stays where it was.

    Given a `dtype`, it refuses tensors of any other.
    """

    __slots__ = ("_elements", "_lods", "dtype")

    def __init__(self, dtype: Any = None) -> None:
        self.dtype = None if dtype is None else DType.of(dtype)
        self._elements: list[Array | Tensor | None] = []  # plain CPU data is an array, which is cheaper to make
        self._lods: dict[int, Offsets] = {}

    @staticmethod
    def like(array: TensorArray, value: Any) -> TensorArray:
        """An array with the types, shapes, offsets and gaps of `array`, whose every element is filled with `value`."""
        made = TensorArray(array.dtype)
        made._lods = array._lods.copy()
        made._elements = [None if element is None else made._own(element) for element in array._elements]
        for element in made._elements:
            if element is not None:
                fill(element, value)
        return made

    def append(self, tensor: Any, lod: Sequence[Any] | None = None) -> None:
        """Add a copy of `tensor` at the end, and with it the sequence offsets `lod`."""
        if lod is None:
            self._elements.append(self._own(tensor))
        else:
            self.write(len(self._elements), tensor, lod)

    def write(self, index: int, tensor: Any, lod: Sequence[Any] | None = None) -> None:
        """Put a copy of `tensor` at `index`. Past the end the array grows, and leaves a gap to be written later."""
        (index,) = integers((index,), "indexes")
        at = index if index >= 0 else self._position(index)
        if at - len(self) > MAX_TENSORS:
            raise LimitError(f"index {at} would leave a gap of more than {MAX_TENSORS:,} elements")
        element = self._own(tensor)
        if lod is None:
            self._lods.pop(at, None)
        else:
            self._lods[at] = _offsets(lod, element.shape)
        self._elements += [None] * (at + 1 - len(self))
        self._elements[at] = element

    def read(self, index: int) -> Tensor:
        """A copy of the element at `index`, which may be negative."""
        return readable(self._own(self._element(index)))

    def lod(self, index: int) -> Offsets:
        """The sequence offsets that were written with the element at `index`; () if none were."""
        self._element(index)
        return self._lods.get(self._position(index), ())

    def pop(self, index: int = -1) -> Tensor:
        """Take out the element at `index`. Those after it move down."""
        element, at = self._element(index), self._position(index)
        del self._elements[at]
        self._lods.pop(at, None)
        if at < len(self):
            self._lods = {other - (other > at): lod for other, lod in self._lods.items()}
        return readable(element)

    def to_tensor(self, axis: int = 0, stack: bool = False) -> tuple[Tensor, Tensor]:
        """The elements concatenated along `axis` or stacked on it, in new memory where the first of them is; and each
        element's own extent on that axis, as INT32 on the CPU. Where an element has no such axis, that is 1."""
        if not self._elements:
            raise ShapeError("the array is empty: it has no element 0 to give a shape and a dtype")
        if type(None) in set(map(type, self._elements)):
            self._element([element is None for element in self._elements].index(True))
        joined, extents = join(self._elements, integers((axis,), "axes")[0], bool(stack), None, "element")
        return joined, from_array(python_values(extents, DType.INT32))

    def __len__(self) -> int:
        return len(self._elements)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.read, range(len(self)))

    __getitem__ = read
    __setitem__ = write

    def __repr__(self) -> str:
        return f"TensorArray[length={len(self)}, type={self.dtype or 'any'}]"

    def _own(self, source: Any) -> Array | Tensor:
        """A copy to keep."""
        if type(source) is not _ndarray or (dtype := VIEWABLE.get(source.dtype)) is None:
            if self.dtype and type(source) in PYTHON_VALUES:
                source = python_values(source, self.dtype)
            source = source if type(source) is Tensor else readable(source)
            dtype = source.dtype
            if source.location is CPU and not source._declared and not dtype.packed:
                source = source._as_array() if source._array is None else source._array
        if self.dtype is not None and dtype is not self.dtype:
            raise DTypeError(f"this array holds {self.dtype}, got {dtype}; convert it first with engine_io.cast")
        return source.copy() if type(source) is _ndarray else clone(source)

    def _position(self, index: int) -> int:
        (index,) = integers((index,), "indexes")
        if not -len(self) <= index < len(self):
            raise BoundsError(f"index {index} is out of bounds for an array of {len(self)} elements")
        return index % len(self)

    def _element(self, index: int) -> Array | Tensor:
        element = self._elements[self._position(index)]
        if element is None:
            raise BoundsError(f"element {index} was never written")
        return element


def _offsets(lod: Sequence[Any], shape: Shape) -> Offsets:
    """Checked levels, from a list of them or from one."""
    nested = all(hasattr(level, "__len__") for level in lod)
    levels = tuple(integers(level, "sequence offsets") for level in (lod if nested else [lod]))
    ends = [len(level) - 1 for level in levels[1:]] + [shape[0] if shape else 1]
    for level, end in zip(levels, ends, strict=False):
        if level[:1] != (0,) or level[-1] != end or list(level) != sorted(level):
            raise ShapeError(f"sequence offsets must rise from 0 to {end}, the count they cut, got {quoted(level)}")
    return levels
