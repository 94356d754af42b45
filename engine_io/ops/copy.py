"""Moving data, within and between the three locations.

Every function waits for its work, unless it is given a `stream` and writes to a GPU. Then the work is only queued:
the memory stays alive until it is done, and engine_io's later use of that memory waits for it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, overload

import numpy as np

from engine_io.errors import ArgumentError, DTypeError, ShapeError
from engine_io.ops.create import empty_map, uninitialised
from engine_io.ops.strided import copy_on_host
from engine_io.ops.transfer import queued
from engine_io.ops.values import as_bytes, readable
from engine_io.tensor.adopt import as_tensor
from engine_io.tensor.map import TensorMap
from engine_io.tensor.ordering import settle
from engine_io.tensor.tensor import Tensor
from engine_io.types.location import CPU, GPU, Location


def copy(dst: Any, src: Any, stream: Any = None) -> None:
    """Copy the values of `src` into `dst`, in logical order. They have the same dtype and shape, and may overlap."""
    dst, src = writable(dst), readable(src)
    if dst.dtype is not src.dtype:
        raise DTypeError(f"cannot copy {src.dtype} into {dst.dtype}; convert it first with engine_io.cast")
    if dst.shape != src.shape:
        raise ShapeError(f"cannot copy shape {src.shape} into shape {dst.shape}")
    if dst.layout and src.layout and (dst.layout, dst.logical_shape) != (src.layout, src.logical_shape):
        raise ShapeError(
            f"cannot copy {src.layout} {src.logical_shape} into {dst.layout} {dst.logical_shape}; "
            "use engine_io.relayout(src, dst.layout, out=dst)"
        )
    copy_all([(dst, src)], stream)


def clone(source: Any, location: Location | str | None = None, device: int | None = None, stream: Any = None) -> Tensor:
    """A contiguous copy in new memory, by default where `source` is. It also takes lists and big-endian arrays."""
    source = readable(source)
    location = source.location if location is None else Location.of(location)
    target = _laid_like(source, uninitialised(source.shape, source.dtype, location, _device_for(source, device)))
    copy_all([(target, source)], stream)
    return target


@overload
def to(
    source: Mapping[str, Any], location: Location | str, device: int | None = None, stream: Any = None
) -> TensorMap: ...
@overload
def to(source: Any, location: Location | str, device: int | None = None, stream: Any = None) -> Tensor: ...
def to(source: Any, location: Location | str, device: int | None = None, stream: Any = None) -> Tensor | TensorMap:
    """A tensor, or a whole map, in `location`. What is there already is not copied, and a map moves in one copy."""
    location = Location.of(location)

    def is_there(tensor: Tensor) -> bool:
        return tensor.location is location and (location is not GPU or device in (None, tensor.device))

    if not isinstance(source, Mapping):
        source = readable(source)
        return source if is_there(source) else clone(source, location, device, stream)
    result = TensorMap({name: readable(value) for name, value in source.items() if value is not None})
    moving = {name: tensor for name, tensor in result.items() if not is_there(tensor)}
    if moving:
        index = _device_for(next(iter(moving.values())), device)
        fresh = empty_map({name: (tensor.shape, tensor.dtype) for name, tensor in moving.items()}, location, index)
        copy_all(zip(fresh.values(), moving.values(), strict=True), stream, fresh=True)
        result.update({name: _laid_like(tensor, fresh[name]) for name, tensor in moving.items()})
    return result


def on_host(tensor: Tensor) -> Tensor:
    """`tensor` as the host can read it now: itself, once our work on it is done, or a copy of what is on a GPU."""
    if tensor.location is GPU:
        return clone(tensor, CPU)
    if tensor.location is not CPU:
        settle(tensor)
    return tensor


def host_bytes(tensor: Tensor) -> memoryview:
    """A tensor's bytes in row-major order, wherever it is. They may be its own."""
    return as_bytes(on_host(tensor) if tensor.contiguous else clone(tensor, CPU)).numpy().data


def writable(target: Any) -> Tensor:
    """`target` as a Tensor, if each of its elements can be written."""
    tensor = as_tensor(target)
    if tensor.readonly or isinstance(target, np.generic):
        raise ArgumentError(f"cannot write to {tensor}: it is read-only")
    if not tensor.contiguous and any(n > 1 and not step for n, step in zip(tensor.shape, tensor.strides, strict=True)):
        raise ArgumentError(f"cannot write to {tensor}: with strides {tensor.strides} its elements share memory")
    return tensor


def copy_all(pairs: Iterable[tuple[Tensor, Tensor]], stream: Any = None, fresh: bool = False) -> None:
    """Copy each checked (dst, src). `fresh` says that the targets are, in order, the tensors of one `empty_map`."""
    by_device: dict[int, list[tuple[Tensor, Tensor]]] = {}
    for dst, src in pairs:
        if 0 in dst.shape:
            continue
        if dst.dtype.packed:
            dst, src = _packed_pair(dst, src, stream)
        if GPU in (dst.location, src.location):
            by_device.setdefault(dst.device if dst.location is GPU else src.device, []).append((dst, src))
        else:
            settle(dst, src)
            copy_on_host(dst, src)
    for crossing in by_device.values():
        with queued([tensor for pair in crossing for tensor in pair], stream, crossing[0][0].location is GPU) as work:
            for dst, src in work.batched(crossing) if fresh else crossing:
                work.copy(dst, src)


def _packed_pair(dst: Tensor, src: Tensor, stream: Any) -> tuple[Tensor, Tensor]:
    """Two 4-bit tensors as bytes of one shape."""
    if not (dst.contiguous or src.contiguous):
        src = clone(src, stream=stream if src.location is dst.location and src.device == dst.device else None)
    dst, src = as_bytes(dst), as_bytes(src)
    return (dst.reshape(src.shape), src) if dst.contiguous else (dst, src.reshape(dst.shape))


def _laid_like(source: Tensor, target: Tensor) -> Tensor:
    return target.with_layout(source.layout, source.logical_shape) if source.layout else target


def _device_for(source: Tensor, device: int | None) -> int:
    return source.device if device is None else device
