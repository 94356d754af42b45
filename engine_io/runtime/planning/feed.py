"""Reading what a caller passes, into values and the key of their plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from engine_io.errors import ArgumentError, EngineIOError, TensorNameError, listed, naming
from engine_io.memory.address import Array
from engine_io.memory.pool import DEVICE_ALIGNMENT
from engine_io.memory.stream import Stream
from engine_io.ops.copy import on_host, writable
from engine_io.ops.values import PYTHON_VALUES, python_values, values_of
from engine_io.runtime.backend import Backend
from engine_io.runtime.planning.state import shared_memory
from engine_io.tensor.adopt import as_tensor, plain
from engine_io.tensor.tensor import Tensor
from engine_io.types.location import CPU, GPU

Value = Array | Tensor
"""An input: an array where NumPy can say all there is to say of it, and otherwise a Tensor."""

Key = tuple[Any, ...]
"""All that a plan depends on: `outputs`, `location` and `cast`, and then what the functions below add."""
SHAPES = slice(4, None, 3)
"""Where the inputs' shapes are, in the key of a direct plan."""

_ndarray = np.ndarray


def gather(backend: Backend, feed: Any, key: list[object]) -> dict[str, Value]:
    """The values of a feed. Three items are added to `key` for each: its name, its shape, and all else that a plan
    depends on."""
    values: dict[str, Value] = {}
    try:
        items = feed.items()
    except AttributeError:
        names = listed(backend.inputs)
        raise ArgumentError(
            f"a feed maps names to arrays, got {type(feed).__name__}; the inputs are: {names}"
        ) from None
    for name, value in items:
        if type(value) is not _ndarray:
            if value is None:
                continue
            value = _admit(backend, name, value)
            if type(value) is Tensor:
                key += name, value.shape, _placement(value)
                values[name] = value
                continue
        key += name, value.shape, value.dtype
        values[name] = value
    return values


def _admit(backend: Backend, name: str, value: Any) -> Value:
    if type(value) is not Tensor:
        if name not in backend.inputs:
            raise TensorNameError.unknown("input", name, backend.inputs)
        try:
            value = _adopt(value, backend, name)
        except EngineIOError as error:
            raise naming(error, "input", name) from None
        if type(value) is not Tensor:
            return value  # type: ignore[no-any-return]
    if value.location is not CPU or value._declared or value.dtype.packed:
        return value
    return value._as_array() if value._array is None else value._array


def _adopt(value: Any, backend: Backend, name: str) -> Value:
    if getattr(value, "is_cpu", False):  # torch: its own view costs a fifth of a DLPack exchange
        try:
            return value.numpy()  # type: ignore[no-any-return]
        except (RuntimeError, TypeError):
            pass
    if isinstance(value, PYTHON_VALUES):
        return python_values(value, backend.inputs[name].dtype)
    return plain(value) if isinstance(value, np.ndarray | np.generic) else as_tensor(value)


def alignment_of(tensor: Tensor) -> int:
    """What a tensor's address must be a multiple of, for an engine to use it where it is."""
    return DEVICE_ALIGNMENT if tensor.location is GPU else max(1, tensor.dtype.bits >> 3)


def _placement(tensor: Tensor) -> tuple[object, ...]:
    aligned = tensor.ptr % alignment_of(tensor) == 0
    return tensor.dtype, tensor.location, tensor.device, tensor.contiguous, aligned, tensor._declared


def wait_for(stream: Any, device: int | None, values: dict[str, Value]) -> None:
    """Wait on the host for the caller's stream, which is on the engine's GPU or else on the feed's."""
    if device is None:
        device = max((value.device for value in values.values() if isinstance(value, Tensor)), default=0)
    (stream if isinstance(stream, Stream) else Stream.of(stream, device)).synchronize()


def gather_shape_values(
    backend: Backend, names: list[str], values: dict[str, Value], key: list[object], stream: Any
) -> None:
    """Bring to the host the inputs that a GPU engine reads there. Their values decide shapes, so they join `key`."""
    if stream is not None:
        wait_for(stream, backend.device, values)
    for name in names:
        if (value := values.get(name)) is not None:
            if isinstance(value, Tensor):
                value = values_of(on_host(value))
            values[name] = value = value.copy()
            key.append(value.tobytes())


def gather_targets(backend: Backend, out: Any, values: dict[str, Value], key: list[object]) -> dict[str, Tensor]:
    """The memory that `out=` names. Where it is, and which inputs it shares, are added to `key`."""
    if not isinstance(out, Mapping):
        raise ArgumentError(
            f"out= maps names to arrays, got {type(out).__name__}; the outputs are: {listed(backend.outputs)}"
        )
    targets = {}
    for name, value in out.items():
        if value is not None:
            try:
                targets[name] = target = writable(value)
            except EngineIOError as error:
                raise naming(error, "output", name) from None
            key += name, target.shape, _placement(target)
    key.append(shared_memory(values, targets))
    return targets
