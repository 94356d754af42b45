"""TensorRT's value types and callback interfaces, with the oddities of the real bindings."""

import enum
import sys

from onnx import TensorProto

DATA_TYPES = {
    # name: (value, bits, ONNX type, the module's alias for it)
    "FLOAT": (0, 32, TensorProto.FLOAT, "float32"),
    "HALF": (1, 16, TensorProto.FLOAT16, "float16"),
    "INT8": (2, 8, TensorProto.INT8, "int8"),
    "INT32": (3, 32, TensorProto.INT32, "int32"),
    "BOOL": (4, 8, TensorProto.BOOL, "bool"),
    "UINT8": (5, 8, TensorProto.UINT8, "uint8"),
    "FP8": (6, 8, TensorProto.FLOAT8E4M3FN, "fp8"),
    "BF16": (7, 16, TensorProto.BFLOAT16, "bfloat16"),
    "INT64": (8, 64, TensorProto.INT64, "int64"),
    "INT4": (9, 4, TensorProto.INT4, "int4"),
    "FP4": (10, 4, TensorProto.FLOAT4E2M1, "fp4"),
    "E8M0": (11, 8, TensorProto.FLOAT8E8M0, "e8m0"),
}


class Enum(enum.Enum):
    """Like pybind11's: truthy even at 0, and equal to no int."""

    def __int__(self):
        return self.value


class DataType(Enum):
    @property
    def itemsize(self):
        bits = DATA_TYPES[self.name][1]
        return None if self.name == "E8M0" else 0.5 if bits == 4 else bits // 8


class Dims:
    """`Dims(None)` is the invalid shape, of rank -1."""

    MAX_DIMS = 8
    __hash__ = None

    def __init__(self, extents=()):
        self._extents = None if extents is None else tuple(map(int, extents))
        if len(self._extents or ()) > self.MAX_DIMS:
            raise ValueError(f"Input length {len(self._extents)}. Max expected length is {self.MAX_DIMS}")

    def __len__(self):
        return -1 if self._extents is None else len(self._extents)

    def __getitem__(self, index):
        return (self._extents or ())[index]

    def __eq__(self, other):
        if not isinstance(other, tuple | list):
            raise TypeError("__eq__(): incompatible function arguments")
        return self._extents == tuple(other)

    def __repr__(self):
        return str(self._extents)


class _Interface(type):
    def __call__(cls, *args, **kwargs):
        instance = super().__call__(*args, **kwargs)
        if not hasattr(instance, "_initialized"):
            raise TypeError(f"{cls.__name__}: the base's __init__() must be called when overriding __init__")
        return instance


class Interface(metaclass=_Interface):
    """A class for users to derive from."""

    def __init__(self):
        self._initialized = True


def swallowing(callback, *args):
    """Call user code as the bindings do: an exception is printed, and None returned."""
    try:
        return callback(*args)
    except Exception as error:
        print(f"[ERROR] Exception caught in {callback.__name__}(): {error}", file=sys.stderr)
        return None
