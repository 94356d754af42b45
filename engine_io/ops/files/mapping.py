"""Mapping a file on Linux, so that its tensors keep their values whatever is written to it afterwards.

A mapping shows what other programs write into its file, and crashes the process if they cut the file short, as
`numpy.save` does. A lease makes such a writer wait, while the mapping moves to a copy at the same address.
"""

from __future__ import annotations

import ctypes
import fcntl
import logging
import mmap
import os
import signal
import threading
import time
from contextlib import suppress
from typing import IO, BinaryIO
from weakref import WeakSet, finalize

from engine_io.memory.address import MEMORY, Array, array_at
from engine_io.types.dtype import DType

_FIXED, _NO_RESERVE = 0x10, 0x4000  # without the second, Linux refuses a private mapping larger than its memory
_LOOK_EVERY = 0.05  # seconds; a library cannot take the process's signals to be told

_libc = ctypes.CDLL(None)
_mmap = ctypes.CFUNCTYPE(*[ctypes.c_ssize_t] * 7, use_errno=True)(("mmap", _libc))
_munmap = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_ssize_t, ctypes.c_ssize_t)(("munmap", _libc))


def mapped(file: BinaryIO, size: int) -> Array:
    """The file's bytes. Writing to them never changes the file."""
    mapping = _Mapping(file, size)
    with suppress(OSError):  # it is another user's, it is open for writing, or its file system has no leases
        mapping.lease(file)
        _watcher.watch(mapping)
    return array_at(mapping.address, (size,), DType.UINT8.numpy, None, mapping, False)


class _Mapping:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self.address, self._size = _map(file, size, 0), size
        finalize(self, _munmap, self.address, size).atexit = False

    def lease(self, file: BinaryIO) -> None:
        self._leased = os.dup(file.fileno())
        self._release = finalize(self, _end_lease, self._leased, os.getpid())
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored, where SIGIO would end the process
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)

    def has_a_writer_waiting(self) -> bool:
        return self._release.alive and fcntl.fcntl(self._leased, fcntl.F_GETLEASE) != fcntl.F_RDLCK

    def move_to_a_copy(self) -> None:
        from tempfile import TemporaryFile

        try:
            with TemporaryFile() as copy:
                copy.write(MEMORY[self.address : self.address + self._size])
                copy.flush()
                _map(copy, self._size, self.address)
        except OSError as error:
            logging.getLogger("engine_io.files").error(
                "cannot keep the tensors of a file that is being written: %s", error
            )
        finally:
            self._release()


def _map(file: IO[bytes], size: int, at: int) -> int:
    flags = mmap.MAP_PRIVATE | _NO_RESERVE | (_FIXED if at else 0)
    address: int = _mmap(at, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def _end_lease(file: int, pid: int) -> None:
    if os.getpid() == pid:  # a forked child shares its parent's lease
        with suppress(OSError):  # it was never granted, or has run out
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    os.close(file)


class _Watcher:
    """One thread, which runs while any leased mapping is alive."""

    def __init__(self) -> None:
        self._mappings: WeakSet[_Mapping] = WeakSet()
        self._lock, self._running = threading.Lock(), False

    def watch(self, mapping: _Mapping) -> None:
        with self._lock:
            self._mappings.add(mapping)
            if not self._running:
                threading.Thread(target=self._run, name="engine_io.files", daemon=True).start()
                self._running = True

    def _run(self) -> None:
        while self._look():
            time.sleep(_LOOK_EVERY)

    def _look(self) -> bool:
        with self._lock:
            mappings = list(self._mappings)
            self._running = bool(mappings)
        for mapping in filter(_Mapping.has_a_writer_waiting, mappings):
            mapping.move_to_a_copy()
        return bool(mappings)


_watcher = _Watcher()
os.register_at_fork(after_in_child=_watcher.__init__)  # type: ignore[misc]
