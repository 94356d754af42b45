"""What can be told of a plan from its first bytes, before TensorRT is imported."""

from __future__ import annotations

from typing import NamedTuple

from engine_io.errors import LoadError
from engine_io.limits import MAX_HEADER_BYTES

_RTX_MAGIC = b"vtrt"
_MAGICS = (b"ftrt", b"ptrt", _RTX_MAGIC)
_HEADER_BYTES = 64

CUT_SHORT = "the plan is cut short, or not of the size that its header gives; copy it again, or rebuild it"


class Plan(NamedTuple):
    """A serialized engine, without any wrapper."""

    data: memoryview

    @staticmethod
    def of(data: memoryview) -> Plan:
        """The plan in a file's bytes."""
        start = _start(data)
        if not data:
            raise LoadError("it is empty; rebuild the plan")
        if start is None:
            raise LoadError(
                f"it is not a TensorRT plan, which begins with {_MAGICS[0]!r} or {_RTX_MAGIC!r}: it begins with "
                f"{bytes(data[:16])!r}; build a plan with `engine-io build MODEL.onnx -o PLAN`"
            )
        if len(data) - start < _HEADER_BYTES:
            raise LoadError(CUT_SHORT)
        return Plan(data[start:])

    @property
    def rtx(self) -> bool:
        """Whether TensorRT-RTX built it."""
        return self.data[:4] == _RTX_MAGIC

    @property
    def looks_cut(self) -> bool:
        """Whether its header gives a greater size. That field is undocumented, so it only explains a failure."""
        return self.rtx and len(self.data) < int.from_bytes(self.data[16:24], "little") < 2**40


def is_plan(data: memoryview) -> bool:
    """Whether `data` begins as a plan does."""
    return _start(data) is not None


def _start(data: memoryview) -> int | None:
    """Where the magic is: first, or after the length and the JSON that Ultralytics puts before a plan."""
    if bytes(data[:4]) in _MAGICS:
        return 0
    length = int.from_bytes(data[:4], "little")
    return 4 + length if length <= MAX_HEADER_BYTES and bytes(data[4 + length : 8 + length]) in _MAGICS else None
