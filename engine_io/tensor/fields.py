"""What a Tensor stores, and the means by which callers can read it and not assign it."""

from __future__ import annotations

import ctypes
from typing import Any

from engine_io.memory.address import Array, immortalise
from engine_io.types.dtype import DType
from engine_io.types.layout import Layout
from engine_io.types.location import Location
from engine_io.types.sizes import Shape


class Fields:
    """Only the code that makes a Tensor assigns these, before anyone else has it."""

    __slots__ = (
        "__weakref__", "_array", "_declared", "_dense", "_device", "_dtype", "_location", "_owner", "_ptr",
        "_readonly", "_shape", "_strides",
    )  # fmt: skip

    _location: Location
    _dtype: DType
    _shape: Shape
    _strides: Shape
    _ptr: int
    _device: int
    _owner: Any
    _readonly: bool
    _dense: bool  # True where it is known to be contiguous; False says nothing
    _declared: tuple[Layout, Shape] | None  # the layout and the logical shape
    _array: Array | None  # the same view of CPU memory for NumPy, once it has been asked for


class _Member(ctypes.Structure):
    """CPython's `PyMemberDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_int),
        ("offset", ctypes.c_ssize_t),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_READONLY = 1
_DEFINITION = object.__basicsize__ + 24  # in a slot's descriptor, after its class, its name and its qualified name
_describe = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.POINTER(_Member))(
    ("PyDescr_NewMember", ctypes.pythonapi)
)


def read_only(name: str) -> Any:
    """A second descriptor for the slot `_name`, which refuses assignment.

    It reads as quickly as the slot. A property would not, and `__setattr__` would slow the making of each view.
    """
    own = ctypes.POINTER(_Member).from_address(id(vars(Fields)[f"_{name}"]) + _DEFINITION).contents
    public = _Member(name.encode(), own.type, own.offset, _READONLY)
    immortalise(public)  # the descriptor keeps only a pointer to it
    return _describe(Fields, public)
