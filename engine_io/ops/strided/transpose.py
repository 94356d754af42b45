"""Transposing matrices in host memory with ONNX Runtime's vector code, which is several times faster than NumPy's."""

from __future__ import annotations

from functools import cache
from itertools import pairwise
from typing import Any

from engine_io.ops.ort import onnxruntime
from engine_io.types.dtype import DType
from engine_io.types.sizes import Shape

WORDS = {1: DType.UINT8, 2: DType.UINT16, 4: DType.UINT32, 8: DType.UINT64}
"""What can be transposed, by its width in bytes."""

_TWO_PASSES = range(2**15, 2**21)  # the bytes of a matrix that is worth a call of its own, and that stays in the cache


def transpose(count: int, rows: int, columns: int, word: int, dst: int, src: int) -> None:
    """Write at `dst` the transposes of the `count` dense matrices at `src`. The two do not overlap.

    The vector code has tiles of 8 bytes a side, or of 4 wider words, so it cannot take an image's three channels. But
    (pixels / lanes, lanes, channels) comes right in two passes that each move the first axis to the end, and fit it.
    """
    size, lanes = rows * columns * word, 8 // word
    channels, pixels = (rows, columns) if rows < columns else (columns, rows)
    if channels > 3 or word > 2 or pixels % lanes or size not in _TWO_PASSES:
        _run(_session(word, (0, 2, 1), 1), dst, (count, columns, rows), src, (count, rows, columns))
        return
    planar, interleaved = (1, channels, pixels // lanes, lanes), (1, pixels // lanes, lanes, channels)
    for at in range(0, count * size, size):
        if channels == columns:
            _run(_session(word, (0, 2, 3, 1), 2), dst + at, planar, src + at, interleaved)
        else:
            _run(_session(word, (0, 3, 1, 2), 2), dst + at, interleaved, src + at, planar)


def _run(loaded: tuple[Any, int], dst: int, dst_shape: Shape, src: int, src_shape: Shape) -> None:
    session, code = loaded
    binding = session.io_binding()
    binding.bind_input("0", "cpu", 0, code, src_shape, src)
    binding.bind_output("y", "cpu", 0, code, dst_shape, dst)
    session.run_with_iobinding(binding)


@cache
def _session(word: int, order: Shape, passes: int) -> tuple[Any, int]:
    ort, code = onnxruntime(), WORDS[word].onnx or 0
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1  # no pool to spin beside an engine's, or to be lost in a fork
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # it would merge the passes
    return ort.InferenceSession(_model(code, order, passes), options, ["CPUExecutionProvider"]), code


def _model(code: int, order: Shape, passes: int) -> bytes:
    """A chain of Transpose nodes from "0" to "y". The field numbers are onnx.proto's; onnx may not be installed."""
    perm = _field(1, b"perm") + b"".join(_field(8, axis) for axis in order) + _field(20, 7)
    names = [b"%d" % at for at in range(passes)] + [b"y"]
    nodes = [_field(1, a) + _field(2, b) + _field(4, b"Transpose") + _field(5, perm) for a, b in pairwise(names)]
    typed = _field(2, _field(1, _field(1, code)))
    ends = _field(11, _field(1, names[0]) + typed) + _field(12, _field(1, names[-1]) + typed)
    graph = b"".join(_field(1, node) for node in nodes) + _field(2, b"transpose") + ends
    return _field(1, 8) + _field(7, graph) + _field(8, _field(2, 13))  # IR version 8, opset 13


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    return _varint(number << 3) + _varint(value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
