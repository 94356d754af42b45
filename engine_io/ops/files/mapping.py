"""Mapping a file, so that its tensors keep their values whatever is written to it afterwards.

A mapping shows what other programs write into its file, and crashes the process if they cut the file short, as
`numpy.save` does. On Linux a lease makes such a writer wait, while the mapping moves to a copy at the same address.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import threading
import weakref
from contextlib import suppress
from typing import BinaryIO

import numpy as np

from engine_io.memory.address import Array, address_of

_FIXED, _NO_RESERVE = 0x10, 0x4000  # without the second, Linux refuses a private mapping larger than its memory
_LOOK_EVERY = 0.05  # seconds; a library cannot take the process's signals to be told


if sys.platform == "linux":
    import fcntl
    import signal

    def mapped(file: BinaryIO, size: int) -> Array:
        """The file's bytes. Writing to them never changes the file."""
        mapping = mmap.mmap(file.fileno(), size, mmap.MAP_PRIVATE | _NO_RESERVE)
        array = np.frombuffer(mapping, np.uint8)
        try:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored, where SIGIO would end the process
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:  # it is another user's, it is open for writing, or its file system has no leases
            return array
        dropped = threading.Event()
        watched = os.dup(file.fileno()), weakref.ref(mapping, lambda _: dropped.set()), address_of(array), dropped
        threading.Thread(target=_hold_lease, args=watched, name="engine_io.files", daemon=True).start()
        return array

    def _hold_lease(file: int, mapping: weakref.ref[mmap.mmap], address: int, dropped: threading.Event) -> None:
        try:
            while fcntl.fcntl(file, fcntl.F_GETLEASE) == fcntl.F_RDLCK and not dropped.wait(_LOOK_EVERY):
                pass
            if (alive := mapping()) is not None:
                _move_to_a_copy(alive, address)
        finally:
            with os.fdopen(file), suppress(BlockingIOError):  # the lease has run out already
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _move_to_a_copy(mapping: mmap.mmap, address: int) -> None:
        from tempfile import TemporaryFile

        with TemporaryFile() as copy:
            copy.write(mapping)
            copy.flush()
            remap = ctypes.CFUNCTYPE(*[ctypes.c_ssize_t] * 7, use_errno=True)(("mmap", ctypes.CDLL(None)))
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _NO_RESERVE | _FIXED
            if remap(address, len(mapping), access, flags, copy.fileno(), 0) != address:
                raise OSError(ctypes.get_errno(), "cannot move mapped tensors away from a file that is being written")

else:

    def mapped(file: BinaryIO, size: int) -> Array:
        """The file's bytes. Writing to them never changes the file."""
        return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY), np.uint8)
