"""One tensor as the Open Inference Protocol spells it: an entry in the JSON, with its values there or in bytes."""

from __future__ import annotations

import json
from itertools import chain
from math import prod
from typing import Any

import msgspec
import numpy as np
import orjson

from engine_io.errors import DTypeError, FormatError, ShapeError, quoted
from engine_io.integrations.outgoing import sendable
from engine_io.memory.address import Array
from engine_io.ops.copy import on_host
from engine_io.ops.values import python_values
from engine_io.types.dtype import DType
from engine_io.types.sizes import Shape, byte_size, measure

DATATYPES = {dtype.protocol: dtype for dtype in DType if dtype.protocol and dtype is not DType.BYTES}
_NAMES = {dtype.numpy: name for name, dtype in DATATYPES.items()}
_FLOATS = {dtype.numpy for dtype in DATATYPES.values() if dtype.kind == "float"}
_BOOL = DType.BOOL


class Parameters(msgspec.Struct, frozen=True, gc=False):
    """Those parameters of a tensor that change what is read or written."""

    binary_data_size: int | None = None
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str = ""

    def __post_init__(self) -> None:
        if self.classification or self.shared_memory_region:
            extension = "classification" if self.classification else "shared memory"
            raise ValueError(f"the {extension} extension is not supported; leave that parameter out")


class Entry(msgspec.Struct, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: list[Any] | None = None
    parameters: Parameters | None = None


def read_tensor(entry: Entry, binary: memoryview, offset: int) -> tuple[Array, int]:
    """An entry's values, and the offset in `binary` of the next one's. Every size is checked before it is used."""
    dtype = DATATYPES.get(entry.datatype)
    if dtype is None:
        if entry.datatype == "BYTES":
            raise DTypeError("datatype BYTES holds strings, and an engine takes numbers; send raw bytes as UINT8")
        raise DTypeError(f"unknown datatype {quoted(entry.datatype)}; use one of: {', '.join(DATATYPES)}")
    shape, strides, count = measure(entry.shape)
    nbytes = byte_size(count, dtype.bits)
    if not count:  # NumPy sizes an empty array by its other axes
        byte_size(strides[0] * (shape[0] or 1), dtype.bits)
    size = entry.parameters.binary_data_size if entry.parameters else None
    if size is None:
        if entry.data is None:
            raise FormatError('expected its values in "data", or the parameter "binary_data_size"; got neither')
        return python_values(_flat(entry.data, shape), dtype).reshape(shape), offset
    if entry.data:
        raise FormatError('it has both "data" and "binary_data_size"; send one')
    if size != nbytes:
        raise ShapeError(f"{dtype} of shape {shape} takes {nbytes} bytes, and its binary_data_size is {size}")
    if offset + size > len(binary):
        raise ShapeError(f"{dtype} of shape {shape} takes {size} bytes, and the body has {len(binary) - offset} left")
    array: Array = np.ndarray(shape, dtype.numpy, binary, offset)
    if dtype is _BOOL and (top := array.view(np.uint8).max(initial=0)) > 1:
        raise DTypeError(f"a BOOL is the byte 0 or 1, got {top}")
    return array if array.flags.aligned else array.copy(), offset + size


def _flat(data: list[Any], shape: Shape) -> list[Any]:
    """The numbers in `data`, which may be nested along the first axes of `shape`."""
    rows, axis = [data], 0
    while data and type(data[0]) is list:
        if axis + 1 >= len(shape) or {*map(len, rows)} != {shape[axis]} or {*map(type, data)} != {list}:
            raise ShapeError(f"the nesting of its data does not follow its shape {shape}; send one flat list")
        rows, data, axis = data, [*chain.from_iterable(data)], axis + 1
    if len(data) != prod(shape):
        raise ShapeError(f"shape {shape} needs {prod(shape)} values, and its data has {len(data)}")
    if axis and len({*map(len, rows)}) > 1:
        raise ShapeError(f"the rows of its data differ in length, so they cannot have shape {shape}")
    if not {*map(type, data)} <= {int, float, bool}:
        stray = next(value for value in data if not isinstance(value, int | float))
        raise DTypeError(f"expected numbers in its data, got {quoted(stray)}")
    return data


def write_tensor(name: str, value: Any, binary: list[Any] | None) -> dict[str, Any]:
    """The entry for a tensor. Its bytes are added to `binary`; with none, its values go in the entry."""
    if type(value) is not np.ndarray or value.dtype not in _NAMES:
        tensor = on_host(sendable(value))
        value = tensor.numpy().view(DATATYPES[tensor.dtype.protocol or ""].numpy)
    entry, flat = {"name": name, "datatype": _NAMES[value.dtype], "shape": value.shape}, value.ravel()
    if binary is not None:
        entry["parameters"] = {"binary_data_size": flat.nbytes}
        binary.append(flat.view(np.uint8))
    else:
        entry["data"] = msgspec.Raw(_spell(flat))
    return entry


def _spell(flat: Array) -> bytes | str:
    """Values as a JSON list. Floats are written as doubles, which is how clients read them."""
    if flat.dtype in _FLOATS:
        with np.errstate(invalid="ignore"):  # a signalling NaN
            flat = flat.astype(np.float64)
    text = orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY)
    return json.dumps(flat.tolist()) if b"n" in text else text  # orjson writes null for NaN and the infinities
