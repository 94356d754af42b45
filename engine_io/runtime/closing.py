"""What every part of an engine needs in order to close: from a call, from a finalizer, and on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

from engine_io.errors import DeviceError, EngineError
from engine_io.memory.device import Device
from engine_io.runtime.backend import Backend


def closed_error() -> EngineError:
    return EngineError("the engine is closed; load it again to run it")


def context_of(backend: Backend) -> AbstractContextManager[object]:
    """What must be current while `backend` is called, and while its objects are destroyed."""
    return nullcontext() if backend.device is None else Device.of(backend.device)


def as_finalizer(backend: Backend, work: Callable[[], object]) -> None:
    """Clean up from a finalizer, which may have interrupted a capture and has nobody to tell of a failure."""

    def quietly() -> None:
        with suppress(DeviceError):
            work()

    if backend.device is None:
        work()
    else:
        Device.of(backend.device).outside_capture(quietly)
