"""DLPack's structs, declared from dlpack.h without engine_io's help."""

import ctypes
from ctypes import POINTER, Structure, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p


def api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((f"PyCapsule_{name}", ctypes.pythonapi))


name_of = api("GetName", c_char_p, ctypes.py_object)
pointer_of = api("GetPointer", c_void_p, ctypes.py_object, c_char_p)
rename = api("SetName", ctypes.c_int, ctypes.py_object, c_char_p)
new_capsule = api("New", ctypes.py_object, c_void_p, c_char_p, c_void_p)
Deleter = ctypes.CFUNCTYPE(None, c_void_p)


class DLTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Legacy(Structure):
    _fields_ = (("tensor", DLTensor), ("context", c_void_p), ("deleter", Deleter))


class Versioned(Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )


def struct_of(capsule):
    name = name_of(capsule)
    struct = (Legacy if name == b"dltensor" else Versioned).from_address(pointer_of(capsule, name))
    struct.capsule = capsule
    return struct


class Producer:
    """A library that exports INT32 values, or whatever `fields` say instead, and counts its deleter's calls."""

    def __init__(self, shape, strides=None, major=1, flags=0, **fields):
        self.values, self.deleted, self.asked = (c_int32 * 8)(*range(8)), [], []
        self.shape, self.strides = (c_int64 * len(shape))(*shape), strides and (c_int64 * len(strides))(*strides)
        tensor = DLTensor(ctypes.addressof(self.values), 1, 0, len(shape), 0, 32, 1, self.shape, self.strides, 0)
        for name, value in fields.items():
            setattr(tensor, name, value)
        deleter = Deleter(self.deleted.append)
        self.struct = Versioned(major, 0, None, deleter, flags, tensor) if major else Legacy(tensor, None, deleter)

    def __dlpack_device__(self):
        return self.struct.tensor.device_type, self.struct.tensor.device_id

    def __dlpack__(self, **options):
        self.asked.append(options)
        name = b"dltensor" if isinstance(self.struct, Legacy) else b"dltensor_versioned"
        return new_capsule(ctypes.addressof(self.struct), name, None)
