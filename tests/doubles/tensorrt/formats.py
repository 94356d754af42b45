"""Where each scalar of a tensor lies in each of TensorRT's formats. Shares no code with the package under test."""

import math
from typing import NamedTuple

import numpy as np


class Format(NamedTuple):
    value: int
    lanes: int = 1
    channel_axis: int | None = None
    """Counted from the end."""
    channels_last: bool = False
    description: str = ""
    row_bytes: int = 1
    """Each row is padded to a multiple of this."""

    def vector_axis(self, rank):
        return rank + self.channel_axis if self.lanes > 1 else -1

    def strides(self, shape, bits):
        """The strides in vectors, and the number of vectors."""
        extents, order = list(shape), list(range(len(shape)))
        if self.channel_axis:
            extents[self.channel_axis] = -(-shape[self.channel_axis] // self.lanes)
            if self.channels_last:
                order.append(order.pop(self.channel_axis))
        if self.row_bytes > 1:
            pitch = self.row_bytes * 8 // (bits * self.lanes)
            extents[-1] = -(-extents[-1] // pitch) * pitch
        strides, count = [0] * len(shape), 1
        for axis in reversed(order):
            strides[axis], count = count, count * extents[axis]
        return strides, count

    def nbytes(self, shape, bits):
        return -(-self.strides(shape, bits)[1] * self.lanes * bits // 8)

    def _offsets(self, shape, bits):
        offsets = np.zeros(shape, np.int64)
        for axis, (index, stride) in enumerate(zip(np.indices(shape), self.strides(shape, bits)[0], strict=True)):
            vector, lane = divmod(index, self.lanes) if axis == self.vector_axis(len(shape)) else (index, 0)
            offsets += vector * stride * self.lanes + lane
        return offsets.ravel()

    def to_linear(self, memory, shape, bits):
        """The bytes in logical order, and whether all padding was zero."""
        if self.value == 0 or not math.prod(shape):
            return memory, True
        scalars = memory.view(f"u{bits // 8}")
        linear = scalars[self._offsets(shape, bits)]
        return linear.view(np.uint8), np.count_nonzero(linear) == np.count_nonzero(scalars)

    def from_linear(self, linear, shape, bits):
        """The bytes in this format, with zeros for padding."""
        if self.value == 0 or not math.prod(shape):
            return linear
        memory = np.zeros(self.nbytes(shape, bits), np.uint8)
        memory.view(f"u{bits // 8}")[self._offsets(shape, bits)] = linear.view(f"u{bits // 8}")
        return memory


_VECTORIZED = "wide channel vectorized row major {} format"

# The descriptions are worded as in TensorRT 11's lean library. Which of them it gives for HWC and DHWC is not known.
FORMATS = {
    "LINEAR": Format(0, description="Row major linear {} format (kLINEAR)"),
    "CHW2": Format(1, 2, -3, False, f"Two {_VECTORIZED} (kCHW2)"),
    "HWC8": Format(2, 8, -3, True, "Eight channel {} format (kHWC8) where C is padded to a multiple of 8"),
    "CHW4": Format(3, 4, -3, False, f"Four {_VECTORIZED} (kCHW4)"),
    "CHW16": Format(4, 16, -3, False, f"Sixteen {_VECTORIZED} (kCHW16)"),
    "CHW32": Format(5, 32, -3, False, f"Thirty-two {_VECTORIZED} (kCHW32)"),
    "DHWC8": Format(6, 8, -4, True, "Eight channel {} format (kDHWC8) where C is padded to a multiple of 8"),
    "CDHW32": Format(7, 32, -4, False, f"Thirty-two {_VECTORIZED} (kCDHW32) with 3 spatial dimensions"),
    "HWC": Format(8, 1, -3, True, "Channel major format"),
    "DLA_LINEAR": Format(9, description="Row major {} format where column stride % 64 == 0", row_bytes=64),
    "DLA_HWC4": Format(10, 4, -3, True, "Channel major {} format where channel == 4 and column stride % 32 == 0", 64),
    "HWC16": Format(11, 16, -3, True, "Sixteen channel {} format (kHWC16) where C is padded to a multiple of 16"),
    "DHWC": Format(12, 1, -4, True, "Channel major format"),
}
