"""Loads the simulated driver into this process under the name of the real one."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from tests.doubles.cuda.api import ENTRIES
from tests.doubles.cuda.simulator import Simulator

_C_TYPES = {"p": ctypes.c_uint64, "i": ctypes.c_int, "u": ctypes.c_uint, "b": ctypes.c_ubyte, "s": ctypes.c_char_p}
# From CUDA 13 these names also stand for forms that take a context, which are not simulated.
_TWO_FORMS = {"cuCtxGetDevice", "cuCtxSynchronize"}


@functools.cache
def simulator():
    """The process's simulated driver. The first call loads it, and must come before any call to cuda.bindings."""
    sim = Simulator()
    callbacks = {
        name: ctypes.CFUNCTYPE(ctypes.c_int, *(_C_TYPES[code] for code in entry.signature))(
            functools.partial(sim.dispatch, entry)
        )
        for name, entry in ENTRIES.items()
    }

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)
    def lookup(symbol, version):
        name = symbol.decode()
        if name not in callbacks or (name in _TWO_FORMS and version >= 13000):
            return None
        return ctypes.cast(callbacks[name], ctypes.c_void_p).value

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/simulated.so"
        source = Path(__file__).with_name("shim.c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, source], check=True)
        library = ctypes.CDLL(path)
    library.set_lookup(lookup)
    # Finalizers call the driver while the interpreter shuts down, so the callbacks must never be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, lookup, callbacks)))
    return sim
