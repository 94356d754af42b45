"""The safetensors format: the length of a JSON header, the header, and the tensors' bytes with no gaps.

The safetensors package copies what it reads and has no NumPy form of bfloat16 or float8, so the header is read here.
What the format cannot say, a layout or a 4-bit integer type, goes in its metadata, which other readers ignore.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engine_io.errors import EngineIOError, FormatError, LimitError, naming, quoted
from engine_io.limits import MAX_HEADER_BYTES
from engine_io.memory.address import Array
from engine_io.memory.pool import HOST_ALIGNMENT
from engine_io.ops.copy import host_bytes
from engine_io.ops.create import window
from engine_io.ops.files.atomic import atomic_file
from engine_io.ops.files.contents import check_count, check_size, contents
from engine_io.ops.files.json import parse_json
from engine_io.ops.files.names import chosen
from engine_io.tensor.adopt import from_array
from engine_io.tensor.tensor import Tensor
from engine_io.types.dtype import DType
from engine_io.types.sizes import align, measure

_LENGTH_BYTES = 8
_METADATA, _NOTES = "__metadata__", "engine_io"
_DTYPES = {dtype.safetensors: dtype for dtype in DType if dtype.safetensors}


def holds(tensor: Tensor) -> bool:
    return bool(tensor.dtype.safetensors) or tensor.dtype.packed


def load(path: Path, names: Sequence[str] | None) -> dict[str, Tensor]:
    return chosen(parse(contents(path)), names)


def parse(file: Array) -> dict[str, Tensor]:
    start = _LENGTH_BYTES + int.from_bytes(file[:_LENGTH_BYTES].tobytes(), "little")
    if start > file.size:
        raise FormatError(f"it is cut short, or is not safetensors: its header claims {start:,} of {file.size:,} bytes")
    if start > MAX_HEADER_BYTES:
        raise LimitError(f"a header has at most {MAX_HEADER_BYTES:,} bytes, got {start:,}")
    header = parse_json(file[_LENGTH_BYTES:start].tobytes())
    try:
        notes = parse_json((header.pop(_METADATA, None) or {}).get(_NOTES, "{}").encode())
        check_count(len(header))
        end = 0
        for begin, stop in sorted(entry["data_offsets"] for entry in header.values()):
            if begin != end or stop < begin or type(begin + stop) is not int:
                raise FormatError(f"its tensors overlap or leave a gap, at offset {quoted(begin)}; it is damaged")
            end = stop
        check_size(start + end, file.size)
        data = from_array(file[start:])
        noted = [(key, entry, notes.get(key, {})) for key, entry in header.items()]
        return {str(note.get("name", key)): _tensor(key, entry, note, data) for key, entry, note in noted}
    except EngineIOError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        raise FormatError('its header must give each tensor a "dtype", a "shape" and two "data_offsets"') from None


def _tensor(name: str, entry: dict[str, Any], note: dict[str, Any], data: Tensor) -> Tensor:
    try:
        if entry["dtype"] not in _DTYPES:
            raise FormatError(f"its dtype {quoted(entry['dtype'])} is not supported")
        dtype = DType.of(note["dtype"]) if "dtype" in note else _DTYPES[entry["dtype"]]
        shape, _, count = measure(note.get("shape", entry["shape"]))
        begin, end = entry["data_offsets"]
        check_size(dtype.nbytes(count), end - begin)
        tensor = window(data, begin, shape, dtype)
        return tensor.with_layout(note["layout"], note["logical_shape"]) if "layout" in note else tensor
    except EngineIOError as error:
        raise naming(error, "tensor", name) from None


def save(path: Path, tensors: Mapping[str, Tensor]) -> None:
    widest_first = sorted(tensors, key=lambda name: -tensors[name].dtype.bits)  # which keeps each one aligned
    keys = {name: _key(name, tensors) for name in tensors}
    header: dict[str, Any] = dict.fromkeys(keys.values())
    notes, end = {}, 0
    for name in widest_first:
        entry, note = _describe(tensors[name])
        header[keys[name]] = entry | {"data_offsets": [end, end := end + tensors[name].nbytes]}
        if keys[name] != name:
            note["name"] = name
        if note:
            notes[keys[name]] = note
    if notes:
        header[_METADATA] = {_NOTES: json.dumps(notes)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(align(_LENGTH_BYTES + len(text), HOST_ALIGNMENT) - _LENGTH_BYTES)
    with atomic_file(path) as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for name in widest_first:
            file.write(host_bytes(tensors[name]))


def _key(name: str, tensors: Mapping[str, Tensor]) -> str:
    """A name's key in the header, where one name is reserved."""
    key = name
    while key == _METADATA or (key != name and key in tensors):
        key += "_"
    return key


def _describe(tensor: Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
    """A tensor's entry in the header, and our note of what that leaves out."""
    dtype = tensor.dtype
    note = {"layout": tensor.layout.name, "logical_shape": tensor.logical_shape} if tensor.layout else {}
    if dtype.packed and (not dtype.safetensors or tensor.size % 2):  # the format has whole bytes only
        return {"dtype": "U8", "shape": [tensor.nbytes]}, note | {"dtype": dtype.name, "shape": tensor.shape}
    return {"dtype": dtype.safetensors, "shape": tensor.shape}, note
