"""Transposing matrices in host memory with ONNX Runtime's vector code, which is several times faster than NumPy's."""

from __future__ import annotations

from functools import cache
from typing import Any

from engine_io.ops.ort import onnxruntime
from engine_io.types.dtype import DType

WORDS = {1: DType.UINT8, 2: DType.UINT16, 4: DType.UINT32, 8: DType.UINT64}
"""What can be transposed, by its width in bytes."""


def transpose(count: int, rows: int, columns: int, word: int, dst: int, src: int) -> None:
    """Write at `dst` the transposes of the `count` dense matrices at `src`. The two do not overlap."""
    session, code = _session(word)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, code, (count, rows, columns), src)
    binding.bind_output("y", "cpu", 0, code, (count, columns, rows), dst)
    session.run_with_iobinding(binding)


@cache
def _session(word: int) -> tuple[Any, int]:
    ort, code = onnxruntime(), WORDS[word].onnx or 0
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1  # no pool to spin beside an engine's, or to be lost in a fork
    return ort.InferenceSession(_model(code), options, ["CPUExecutionProvider"]), code


def _model(code: int) -> bytes:
    """`y = Transpose<perm = [0, 2, 1]>(x)`. The field numbers are onnx.proto's; onnx itself may not be installed."""
    perm = _field(1, b"perm") + _field(8, 0) + _field(8, 2) + _field(8, 1) + _field(20, 7)
    node = _field(1, b"x") + _field(2, b"y") + _field(4, b"Transpose") + _field(5, perm)
    typed = _field(2, _field(1, _field(1, code)))
    ends = _field(11, _field(1, b"x") + typed) + _field(12, _field(1, b"y") + typed)
    graph, opset = _field(1, node) + _field(2, b"transpose") + ends, _field(2, 13)
    return _field(1, 8) + _field(7, graph) + _field(8, opset)


def _field(number: int, value: int | bytes) -> bytes:
    """A protobuf field whose value, or length, is under 128."""
    key = number << 3 | (2 if isinstance(value, bytes) else 0)
    tag = bytes([key] if key < 128 else [key & 127 | 128, key >> 7])
    return tag + (bytes([len(value)]) + value if isinstance(value, bytes) else bytes([value]))
