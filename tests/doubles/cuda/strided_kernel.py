"""The shipped strided-copy kernel, compiled for the host by g++, as the simulated GPU's body for it."""

import ctypes
import functools
import subprocess
import tempfile

from tests.doubles.cuda.kernels import register_kernel
from tests.doubles.cuda.status import Misuse

ARGUMENT_BYTES = 1464

# The kernel has one barrier, and what comes before it can be repeated. So each block's threads run up to the barrier,
# and then all run again, through it. Without the barrier, a thread would write what the block before had left.
BEFORE = """
#define __device__
#define __global__
#define __shared__ static thread_local
#define __launch_bounds__(threads)
#define __syncthreads() do { if (!released) { waited = true; return; } } while (0)
static thread_local struct { unsigned x; } blockIdx, threadIdx;
static thread_local bool released, waited;
"""
AFTER = f"""
static_assert(sizeof(Copy) == {ARGUMENT_BYTES}, "the argument's size");
extern "C" void run_grid(const Copy* copy, unsigned blocks, unsigned threads) {{
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {{
        released = waited = false;
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) strided_copy(*copy);
        released = true;
        for (threadIdx.x = 0; waited && threadIdx.x < threads; threadIdx.x++) strided_copy(*copy);
    }}
}}
"""


@functools.cache
def run_grid():
    """`run_grid()(argument, blocks, threads)` runs the kernel on host addresses."""
    from engine_io.ops.strided import tiling

    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-o", f"{folder}/kernel.so", "-xc++", "-"]
        subprocess.run(command, input=BEFORE + tiling.source() + AFTER, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernel.so").run_grid


def body(launch):
    from engine_io.ops.strided.tiling import AXIS, MOST_AXES, POINTERS, SIZES

    (argument,) = launch.params
    word, rank = SIZES.unpack_from(argument, POINTERS.size)
    axes = list(AXIS.iter_unpack(argument[-MOST_AXES * AXIS.size :]))[:rank]
    on_host = []
    for side, pointer, access in zip((1, 2), POINTERS.unpack_from(argument), (launch.write, launch.read), strict=True):
        if pointer % word:
            raise Misuse(f"a {word}-byte access at the misaligned address {pointer:#x}")
        reaches = [(axis[0] - 1) * axis[side] * word for axis in axes]
        below = -sum(reach for reach in reaches if reach < 0)
        on_host.append(access(pointer - below, sum(map(abs, reaches)) + word).ctypes.data + below)
    run_grid()(POINTERS.pack(*on_host) + argument[POINTERS.size :], launch.grid[0], launch.block[0])


register_kernel("strided_copy", [ARGUMENT_BYTES], body)
