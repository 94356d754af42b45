"""Loaded modules, and the host functions that stand in for their kernels."""

from collections.abc import Callable
from dataclasses import dataclass

KERNELS = {}


def register_kernel(name, param_sizes, body):
    """Run `body(launch)` whenever a stream reaches a launch of the kernel `name`.

    `param_sizes` gives the bytes of each parameter, which the driver copies when the launch is queued.
    """
    KERNELS[name] = (tuple(param_sizes), body)


@dataclass(frozen=True)
class Launch:
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    params: tuple[bytes, ...]
    read: Callable
    """`read(address, nbytes)`: the device memory there as a uint8 array, once the access is checked."""
    write: Callable
    """The same, for memory that the kernel changes."""


@dataclass(eq=False)
class Module:
    device: int
    loaded: bool = True


@dataclass(eq=False)
class Function:
    module: Module
    name: str
