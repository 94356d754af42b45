"""Device and pinned allocations. Device addresses point into pages that crash the host if it touches them."""

import bisect
import collections
import ctypes
import mmap
from dataclasses import dataclass, field

import numpy as np

from tests.doubles.cuda.status import OUT_OF_MEMORY, Misuse, Refusal

ALIGNMENT = 256
POISON = 0x7FA5
"""Repeated through new and freed memory: NaN as FP16, BF16 and FP32, and huge as FP64 or an integer."""

_ADDRESS_SPACE = 2**40
_QUARANTINE_BYTES = 64 * 2**20


def host_bytes(address, nbytes):
    """Host memory as a uint8 array, unchecked."""
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


@dataclass(eq=False)
class Allocation:
    address: int
    nbytes: int
    device: int
    pinned: bool
    born: int
    """The simulator's time at the allocation."""
    data: np.ndarray = field(repr=False)
    accesses: dict = field(default_factory=dict, repr=False)
    """(stream, start, stop, is a write) -> the last work that made that access."""

    def __str__(self):
        return f"{self.nbytes} bytes of {'pinned' if self.pinned else f'GPU {self.device}'} memory at {self.address:#x}"

    def poison(self):
        self.data.view(np.uint16).fill(POISON)


class Memory:
    def __init__(self):
        self.capacity = 8 * 2**30
        """Bytes on each device."""
        self.reuse_addresses = False
        """Whether a freed device address is handed out again at once."""
        self.since = 0
        """Memory from before this time takes no room: it is what an earlier test had no way to free."""
        self.live = {}
        self._starts = []
        self._reusable = {}
        self._quarantine = collections.deque()
        self._quarantined_bytes = 0
        self._reserved = mmap.mmap(-1, _ADDRESS_SPACE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=0)
        self._base = self._next = np.frombuffer(self._reserved, np.uint8).ctypes.data

    def used(self, device):
        return sum(a.nbytes for a in self.live.values() if a.device == device and not a.pinned and a.born > self.since)

    def allocate(self, nbytes, device, pinned, now):
        if nbytes == 0:
            raise Misuse("an allocation of 0 bytes")
        if nbytes + (0 if pinned else self.used(device)) > self.capacity:
            raise Refusal(OUT_OF_MEMORY)
        span = -(-nbytes // ALIGNMENT) * ALIGNMENT
        if pinned:
            data = np.frombuffer(mmap.mmap(-1, span, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
            address = data.ctypes.data
        else:
            data = np.empty(span, np.uint8)
            address = self._reusable.pop(span, None) or self._fresh_address(span)
        allocation = self.live[address] = Allocation(address, nbytes, device, pinned, now, data)
        allocation.poison()
        bisect.insort(self._starts, address)
        return allocation

    def _fresh_address(self, span):
        address = self._next
        self._next += span + ALIGNMENT  # the gap keeps an overrun from landing in a neighbour
        if self._next > self._base + _ADDRESS_SPACE:
            raise Refusal(OUT_OF_MEMORY)
        return address

    def free(self, allocation):
        del self.live[allocation.address]
        self._starts.remove(allocation.address)
        allocation.poison()
        if allocation.pinned:  # kept mapped for a while, so that a late read finds poison
            self._quarantine.append(allocation)
            self._quarantined_bytes += max(allocation.nbytes, 2**16)
            while self._quarantined_bytes > _QUARANTINE_BYTES and len(self._quarantine) > 1:
                self._quarantined_bytes -= max(self._quarantine.popleft().nbytes, 2**16)
        elif self.reuse_addresses:
            self._reusable[allocation.data.size] = allocation.address

    def is_device_address(self, address):
        return 0 <= address - self._base < _ADDRESS_SPACE

    def find(self, address):
        """The live allocation that holds `address`, or None."""
        index = bisect.bisect_right(self._starts, address) - 1
        allocation = self.live[self._starts[index]] if index >= 0 else None
        return allocation if allocation and address < allocation.address + allocation.nbytes else None

    def holding(self, address, nbytes):
        """The live allocation that holds the whole range; None for pageable host memory."""
        allocation = self.find(address)
        if allocation is None:
            if self.is_device_address(address) or address < mmap.PAGESIZE:
                raise Misuse(f"{address:#x} is in no live allocation")
            if any(0 <= address - freed.address < freed.nbytes for freed in self._quarantine):
                raise Misuse(f"{address:#x} is in pinned memory that was freed")
        elif address + nbytes > allocation.address + allocation.nbytes:
            raise Misuse(f"{nbytes} bytes at {address:#x} overrun the {allocation}")
        return allocation
