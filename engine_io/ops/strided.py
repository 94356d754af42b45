"""The one primitive behind strided copies, fills and layout changes: a copy between two views of one shape."""

from __future__ import annotations

import numpy as np

from engine_io.memory.stream import Stream
from engine_io.ops.create import uninitialised, window
from engine_io.tensor.tensor import Tensor
from engine_io.types.dtype import DType
from engine_io.types.location import CPU_PINNED


def copy_on_host(dst: Tensor, src: Tensor) -> None:
    """Copy between host views of one shape and one dtype of a byte or more. They may overlap."""
    np.copyto(dst.numpy(), src.numpy())


def copy_on_device(dst: Tensor, src: Tensor, stream: Stream) -> None:
    """Queue a copy between non-empty views of one shape and one dtype of a byte or more, which do not overlap."""
    mirrors = []
    for tensor in (dst, src):
        low, high = tensor.span
        span = uninitialised((high - low,), DType.UINT8, CPU_PINNED, tensor.device)
        stream.download(span.ptr, low, high - low)
        start = window(span, tensor.ptr - low, (), tensor.dtype)
        mirrors.append((span, Tensor(CPU_PINNED, tensor.dtype, tensor.shape, start.ptr, tensor.strides, owner=span)))
    stream.synchronize()
    copy_on_host(mirrors[0][1], mirrors[1][1])
    stream.upload(dst.span[0], mirrors[0][0].ptr, mirrors[0][0].nbytes)
    stream.synchronize()
