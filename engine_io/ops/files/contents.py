"""The bytes of a file, and the bytes that a file gets of a tensor."""

from __future__ import annotations

import mmap
import os
import sys
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from engine_io.errors import FormatError, LimitError
from engine_io.limits import MAX_TENSORS
from engine_io.memory.address import Array
from engine_io.ops.create import uninitialised
from engine_io.types.dtype import DType

MAPPED_FROM = 16 * 2**20
"""The size from which a file is mapped. A smaller one is read."""

_CHUNK = 2**20


def contents(path: Path) -> Array:
    """A file's bytes. Writing to them never changes the file."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size >= MAPPED_FROM and sys.platform == "linux":
            from engine_io.ops.files.mapping import mapped

            return mapped(file, size)
        if size >= MAPPED_FROM:
            return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY), np.uint8)
        return read_exactly(file, size) if size else np.frombuffer(bytearray(file.read()), np.uint8)  # a pipe has none


def read_exactly(file: BufferedIOBase, size: int) -> Array:
    """The next `size` bytes, in new aligned memory."""
    raw = uninitialised((size,), DType.UINT8).numpy()
    done = sum(file.readinto(raw[at : at + _CHUNK].data) for at in range(0, size, _CHUNK))
    check_size(size, done)
    return raw


def check_size(claimed: int, held: int) -> None:
    """Refuse data that is not as long as its header says."""
    if claimed != held:
        cause = "it is cut short or damaged" if held < claimed else "it is damaged, or holds more than its header says"
        raise FormatError(f"its header claims {claimed:,} bytes and it holds {held:,}; {cause}")


def check_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise LimitError(f"a file holds at most {MAX_TENSORS:,} tensors, got {count:,}")
