"""**Simulated: nothing here ran on a GPU or on TensorRT.** `engine.run` and Polygraphy's `TrtRunner.infer` each run
small FP32 tensors from host to host, with unchanged shapes, over the simulated driver and the stand-in TensorRT of
`tests/doubles`. Both results are first checked against NumPy.

Calls are those to TensorRT and CUDA in one run, apart from reading attributes and making the CUDA context current.
For the times, the doubles are then made idle: the driver returns at once and the stand-in repeats its last answers.
What is left is each library's own Python, plus the cost of crossing into the doubles. Polygraphy's outputs are
overwritten by its next run, and ours are the caller's to keep.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
from cuda.bindings import driver as cu

import engine_io as eio
from benchmarks.timing import Row, versus
from engine_io.backends.tensorrt.library import Library
from engine_io.memory.device import Device
from tests.doubles import install
from tests.doubles.tensorrt.plan import make_plan
from tests.gpu_check.workload import feed_for, sums


class CudaRuntime:
    """The few functions of libcudart that Polygraphy calls, over the driver, since the real one needs a real driver."""

    def cudaStreamCreate(self, out):
        out._obj.value = int(cu.cuStreamCreate(0)[1])
        return 0

    def cudaStreamSynchronize(self, stream):
        return cu.cuStreamSynchronize(stream.value)[0]

    def cudaStreamDestroy(self, stream):
        return cu.cuStreamDestroy(stream.value)[0]

    def cudaMalloc(self, out, nbytes):
        out._obj.value = int(cu.cuMemAlloc(nbytes.value)[1])
        return 0

    def cudaFree(self, address):
        return cu.cuMemFree(address.value)[0] if address.value else 0

    def cudaMemcpyAsync(self, dst, src, nbytes, kind, stream):
        copy = cu.cuMemcpyHtoDAsync if kind.value == 1 else cu.cuMemcpyDtoHAsync
        return copy(dst.value, src.value, nbytes.value, stream.value)[0]


def polygraphy_runner(trt, plan):
    from polygraphy.backend.trt import TrtRunner
    from polygraphy.cuda import cuda
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.ERROR
    cuda.G_CUDA = object.__new__(cuda.Cuda)
    cuda.G_CUDA.handle = CudaRuntime()
    return TrtRunner(trt.Runtime(Library.for_building().logger).deserialize_cuda_engine(plan))


def make_idle(stack: ExitStack, sim, trt) -> None:
    """Until `stack` closes, have the doubles do no work."""

    def enqueue(context, stream):
        for name, allocator in context._allocators.items():
            allocator.reallocate_output_async(name, 0, 64, 256, stream)
            allocator.notify_shape(name, context.get_tensor_shape(name))
        return True

    for cls in (trt.ICudaEngine, trt.IExecutionContext):
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            if not name.startswith("_"):
                stack.enter_context(patch.object(cls, name, enqueue if "execute" in name else functools.cache(method)))
    busywork = {"cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuGraphLaunch", "cuStreamSynchronize"}
    stack.enter_context(patch.object(sim, "idle", busywork | {"cuCtxPushCurrent", "cuCtxPopCurrent"}))


def compare(sim, trt, inputs: int, outputs: int) -> Iterator[Row]:
    model, feed = sums(inputs, outputs), feed_for(inputs)
    for how, capturable, most in (("plain enqueue", False, 4), ("CUDA graph", True, 2)):
        plan, work = make_plan(model, capturable=capturable), f"{inputs} in, {outputs} out, {how} (simulated)"
        with Device.of(0):
            peer = polygraphy_runner(trt, plan)
            peer.activate()
        with eio.load_engine(plan) as engine, ExitStack() as stack:
            ours, theirs = functools.partial(engine.run, feed), functools.partial(peer.infer, feed)
            counts = []
            for run in (ours, theirs):
                with Device.of(0):
                    for _ in range(20):
                        np.testing.assert_array_equal(run()["y0"], feed["x0"] + feed[f"x{inputs - 1}"])
                    with sim.counting() as calls:
                        run()
                counts.append(calls.total())
            yield Row(f"calls a run: {work}", "Polygraphy", *counts, goal=most / counts[1], unit="calls")
            cu.cuCtxPushCurrent(Device.of(0).context)  # for Polygraphy; ours still pays for making it current
            stack.callback(cu.cuCtxPopCurrent)
            make_idle(stack, sim, trt)
            yield versus(f"Python time a run: {work}", "Polygraphy", ours, theirs, goal=0.5)
        with Device.of(0):
            peer.deactivate()
            del peer, theirs, run
    assert not sim.violations, sim.violations


def rows() -> Iterator[Row]:
    sim = install()
    import tensorrt

    for inputs, outputs in ((1, 1), (3, 2), (60, 60)):
        yield from compare(sim, tensorrt, inputs, outputs)
