"""NumPy's .npy: one array, named after its file."""

from __future__ import annotations

from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from engine_io.errors import FormatError, quoted
from engine_io.memory.address import Array
from engine_io.ops.copy import host_bytes
from engine_io.ops.files.atomic import atomic_file
from engine_io.ops.files.contents import check_size, contents
from engine_io.ops.values import from_values
from engine_io.tensor.tensor import Tensor
from engine_io.types.dtype import DTYPES
from engine_io.types.layout import NCHW
from engine_io.types.sizes import Shape, measure

MOST_HEADER_BYTES = 10_240  # what NumPy itself will parse


class Header(NamedTuple):
    shape: Shape
    fortran_order: bool
    dtype: np.dtype[Any]
    size: int

    def tensor(self, file: Array) -> Tensor:
        """The array in a whole file's bytes. It is a view of them, unless their order has to be swapped."""
        order: Any = "F" if self.fortran_order else "C"
        return from_values(file[self.size :].view(self.dtype).reshape(self.shape, order=order))


def holds(tensor: Tensor) -> bool:
    return tensor.dtype.in_numpy and tensor.layout in (None, NCHW)


def load(path: Path) -> dict[str, Tensor]:
    return {path.stem: parse(contents(path))}


def save(path: Path, tensors: Mapping[str, Tensor]) -> None:
    if len(tensors) != 1:
        raise FormatError(f"a .npy file holds one tensor, got {len(tensors)}; use .npz, .safetensors or a folder")
    with atomic_file(path) as file:
        write(file, *tensors.values())


def parse(file: Array) -> Tensor:
    return read_header(file[:MOST_HEADER_BYTES].tobytes(), file.size).tensor(file)


def read_header(start: bytes, file_size: int) -> Header:
    """The checked header at the `start` of a file."""
    stream = BytesIO(start)
    try:
        major, _ = npy_format.read_magic(stream)
        read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    except Exception as error:  # the header is Python source, and its parser raises errors of many kinds
        raise FormatError(f"it is cut short, or is not .npy data: {quoted(str(error))}") from None
    if dtype.hasobject:
        raise FormatError("it holds pickled objects, which are never loaded; save plain arrays instead")
    if dtype.kind == "V" or dtype.newbyteorder("=") not in DTYPES:
        hint = "; NumPy saves bfloat16 and float8 as such untyped bytes, so use .safetensors" * (dtype.kind == "V")
        raise FormatError(f"it holds NumPy's {quoted(str(dtype))}, not numbers{hint}")
    shape, _, count = measure(shape)
    check_size(stream.tell() + count * dtype.itemsize, file_size)
    return Header(shape, fortran_order, dtype, stream.tell())


def write(file: IO[bytes], tensor: Tensor) -> None:
    header = {"descr": tensor.dtype.numpy.str, "fortran_order": False, "shape": tensor.shape}
    npy_format.write_array_header_1_0(file, header)
    file.write(host_bytes(tensor))
