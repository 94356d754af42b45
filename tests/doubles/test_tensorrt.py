"""The stand-in TensorRT computes what it is given, refuses what the real one refuses, and has the real signatures."""

import enum
import functools
import inspect
import re
import sys

import numpy as np
import pytest
from cuda.bindings import driver as cu

from tests.doubles.cuda.memory import host_bytes
from tests.doubles.tensorrt.driver_gpu import DriverGpu
from tests.doubles.tensorrt.flavours import Flavour, StandIn
from tests.doubles.tensorrt.formats import FORMATS
from tests.doubles.tensorrt.simulated_gpu import SimulatedGpu
from tests.doubles.test_driver import THREAD_LOCAL, ok, pinned, streams, violated

DOUBLE = "g (float[n, 3] x) => (float[n, 3] y) { y = Add(x, x) }"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


class Bench:
    """One context, driven by hand."""

    def __init__(self, trt, model, **options):
        module = trt.module
        self.engine = module.Runtime(module.Logger()).deserialize_cuda_engine(trt.make_plan(model, **options))
        self.context = self.engine.create_execution_context(module.ExecutionContextAllocationStrategy.USER_MANAGED)
        self.context.set_device_memory(ok(cu.cuMemAlloc(8192)), 8192)
        (self.stream,) = streams(1)

    def bind(self, name, values=None, nbytes=256):
        address, memory = pinned(nbytes)
        if values is not None:
            memory[: values.nbytes] = values.reshape(-1).view(np.uint8)
        assert self.context.set_tensor_address(name, address)
        return memory

    def run(self):
        queued = self.context.execute_async_v3(self.stream)
        cu.cuStreamSynchronize(self.stream)
        return queued


@pytest.fixture
def standin(raw, monkeypatch):
    return StandIn(SimulatedGpu(raw), functools.partial(monkeypatch.setitem, sys.modules)).use("11")


def ready(standin, **options):
    bench = Bench(standin, DOUBLE, **options)
    assert bench.context.infer_shapes() == ["x"]
    assert bench.context.set_input_shape("x", (2, 3))
    bench.x, bench.y = bench.bind("x", X).view(np.float32)[:6], bench.bind("y").view(np.float32)[:6]
    return bench


def test_a_run_reads_and_writes_when_the_stream_reaches_it(standin):
    bench = ready(standin)
    assert bench.context.get_tensor_shape("y") == (2, 3)
    assert bench.context.execute_async_v3(bench.stream)
    bench.x += 1
    assert np.isnan(bench.y).all()
    ok(cu.cuStreamSynchronize(bench.stream))
    assert bench.y.tolist() == [2, 4, 6, 8, 10, 12]


def test_inputs_are_consumed_before_outputs_are_written(standin):
    bench, event = ready(standin), ok(cu.cuEventCreate(0))
    assert bench.context.set_input_consumed_event(event) and bench.context.execute_async_v3(bench.stream)
    ok(cu.cuEventSynchronize(event))
    bench.x[:] = 0
    assert np.isnan(bench.y).all()
    ok(cu.cuStreamSynchronize(bench.stream))
    assert bench.y.tolist() == [0, 2, 4, 6, 8, 10]


def test_shapes_are_held_to_the_active_profile_and_a_switch_forgets_them(standin):
    bench = ready(standin, profiles=[{"x": [(1, 3), (2, 3), (2, 3)]}, {"x": [(4, 3), (4, 3), (8, 3)]}])
    assert not any(bench.context.set_input_shape("x", shape) for shape in [(4, 3), (2, 4), (6,)])
    bench.context.set_optimization_profile_async(1, bench.stream)
    assert not bench.run()
    assert bench.context.set_input_shape("x", (4, 3))
    assert not bench.run()
    assert "Address is not set" in standin.logged[-1][1]


@pytest.mark.parametrize(
    ("address", "text"),
    [
        (lambda bench: ok(cu.cuMemAlloc(256)) + 4, "not aligned"),
        (lambda bench: ok(cu.cuMemAlloc(8)), "overrun"),
        (lambda bench: -(-X.ctypes.data // 256) * 256, "pageable"),
        (lambda bench: bench.x.ctypes.data, "overlap"),
    ],
)
def test_a_bad_output_address_is_a_violation(raw, standin, address, text):
    bench = ready(standin)
    bench.context.set_tensor_address("y", address(bench))
    bench.run()
    assert violated(raw, text)


def test_unordered_runs_may_share_neither_a_context_nor_scratch(raw, standin):
    first, second, scratch = ready(standin), ready(standin), ok(cu.cuMemAlloc(4096))
    for bench in (first, second):
        bench.context.set_device_memory(scratch, 4096)
        assert bench.context.execute_async_v3(bench.stream)
    raw.drain()
    assert violated(raw, "races")
    first.context.set_device_memory(scratch, 4095)
    assert not first.run()


def test_destroying_a_context_before_its_run_ends_is_a_violation(raw, standin):
    bench = ready(standin)
    assert bench.context.execute_async_v3(bench.stream)
    del bench.context
    raw.drain()
    assert violated(raw, "was freed while an engine's run was queued")


def capture(bench):
    ok(cu.cuStreamBeginCapture(bench.stream, THREAD_LOCAL))
    bench.context.execute_async_v3(bench.stream)
    return cu.cuStreamEndCapture(bench.stream)


def test_a_graph_needs_a_warm_up_and_dies_with_its_shapes(raw, standin):
    bench = ready(standin)
    capture(bench)
    assert violated(raw, "no run before it")
    assert bench.run()
    graph = ok(cu.cuGraphInstantiate(ok(capture(bench)), 0))
    bench.x[:] = 5
    ok(cu.cuGraphLaunch(graph, bench.stream))
    ok(cu.cuStreamSynchronize(bench.stream))
    assert (bench.y == 10).all()
    bench.context.set_input_shape("x", (1, 3))
    assert cu.cuGraphLaunch(graph, bench.stream)[0] != 0
    assert violated(raw, "other shapes")


def test_through_driver_calls_alone_a_run_is_deferred_and_can_be_captured(standin):
    gpu = DriverGpu()
    bench, device = ready(StandIn(gpu).use("11")), ok(cu.cuMemAlloc(24))
    bench.context.set_tensor_address("y", device)
    assert bench.context.execute_async_v3(bench.stream)
    graph = ok(cu.cuGraphInstantiate(ok(capture(bench)), 0))
    for value in (5, 6):
        ok(cu.cuGraphLaunch(graph, bench.stream))
        ok(cu.cuMemcpyDtoHAsync(bench.y.ctypes.data, device, 24, bench.stream))
        bench.x[:] = value
        ok(cu.cuStreamSynchronize(bench.stream))
        assert (bench.y == 2 * value).all()
    assert not gpu.violations


def test_an_uncapturable_engine_spoils_the_capture(standin):
    bench = ready(standin, capturable=False)
    assert bench.run()
    assert capture(bench)[0].name == "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"


def test_a_shape_input_is_read_from_the_host_and_held_to_its_profile(raw, standin):
    model = "g (int64[2] size) => (float[?, ?] y) { y = ConstantOfShape(size) }"
    bench = Bench(standin, model, profiles=[{"size": [(1, 1), (2, 2), (4, 4)]}], shape_inputs=["size"])
    assert bench.engine.get_tensor_profile_values(0, "size") == [[1, 1], [2, 2], [4, 4]]
    size = bench.bind("size", np.array([2, 3])).view(np.int64)
    assert bench.context.get_tensor_shape("y") == (2, 3)
    size[0] = 5
    with pytest.raises(RuntimeError):
        bench.context.infer_shapes()
    bench.context.set_tensor_address("size", ok(cu.cuMemAlloc(16)))
    assert not bench.run()
    assert violated(raw, "given device memory")


def test_only_the_allocator_learns_a_data_dependent_shape(standin):
    class Allocator(standin.module.IOutputAllocator):
        def reallocate_output(self, tensor_name, memory, size, alignment):
            self.size, self.address = size, pinned(size)[0]
            return self.address

        def notify_shape(self, tensor_name, shape):
            self.shape = shape

    bench, allocator = Bench(standin, "g (float[3] x) => (int64[1, ?] y) { y = NonZero(x) }"), Allocator()
    bench.bind("x", np.float32([0, 5, 7]))
    assert bench.context.get_tensor_shape("y") == (1, -1)
    assert bench.context.set_output_allocator("y", allocator) and bench.run()
    assert allocator.shape == (1, 2) and allocator.size > 16
    assert host_bytes(allocator.address, 16).view(np.int64).tolist() == [1, 2]


def test_a_vectorised_input_is_read_in_its_format_and_its_padding_must_be_zero(raw, standin):
    bench = Bench(standin, "g (int8[1, 3, 1, 2] x) => (int8[1, 3, 1, 2] y) { y = Identity(x) }", formats={"x": "CHW4"})
    x, y = bench.bind("x", np.int8([1, 3, 5, 0, 2, 4, 6, 0])), bench.bind("y")
    assert bench.run() and y[:6].tolist() == [1, 2, 3, 4, 5, 6] and not raw.violations
    x[3] = 9
    assert bench.run() and violated(raw, "padding")


@pytest.mark.parametrize(("onnx_type", "values"), [("int4", [1, 2, -1]), ("float4e2m1", [0.5, 1, -6])])
def test_four_bit_values_are_packed_low_nibble_first(standin, onnx_type, values):
    bench = Bench(standin, f"g ({onnx_type}[3] x) => (float[3] y) {{ y = Cast<to = 1>(x) }}")
    bench.bind("x", np.uint8([0x21, 0x0F]))
    y = bench.bind("y").view(np.float32)
    assert bench.run() and y[:3].tolist() == values


def test_formats_have_the_sizes_that_the_headers_spell_out():
    scalars = {"LINEAR": 210, "CHW2": 280, "CHW4": 280, "CHW16": 1120, "CHW32": 2240, "HWC": 210, "HWC8": 560}
    scalars |= {"HWC16": 1120, "DLA_LINEAR": 960, "DLA_HWC4": 320, "CDHW32": 8960, "DHWC": 840, "DHWC8": 2240}
    for name, form in FORMATS.items():
        assert form.nbytes((2, 3, 4, 5, 7) if "DHW" in name else (2, 3, 5, 7), 16) == 2 * scalars[name], name


def test_a_plan_that_cannot_be_loaded_gives_none(standin):
    runtime, good = standin.module.Runtime(standin.module.Logger()), standin.make_plan(DOUBLE)
    odd = [{"flavour": "rtx"}, {"flavour": "10.0"}, {"host_code": True}, {"plugins": ["libmissing.so"]}]
    for plan in [b"", good[:-1], b"\2\0\0\0{}" + good, *(standin.make_plan(DOUBLE, **options) for options in odd)]:
        assert runtime.deserialize_cuda_engine(plan) is None
    assert len({message for _, message in standin.logged}) == 6


@pytest.fixture(params=["lean", "rtx"])
def modules(request):
    return Flavour(request.param).module, __import__(f"tensorrt_{request.param}")


def real_signatures(method):
    """The parameter names of each overload, from the docstring that pybind11 writes."""
    overloads = re.findall(rf"{method.__name__}\(self: (.*)\) -> ", method.__doc__)
    return [re.findall(r", (\w+): ", overload) for overload in overloads]


def test_each_member_is_in_the_real_bindings_with_the_same_parameters(modules):
    ours, real = modules
    compared = 0
    for class_name, cls in vars(ours).items():
        assert class_name.startswith("_") or hasattr(real, class_name), class_name
        if not inspect.isclass(cls) or issubclass(cls, enum.Enum):
            continue
        for name, member in vars(cls).items():
            if not name.startswith("_"):
                theirs = getattr(getattr(real, class_name), name)
                if inspect.isfunction(member):
                    assert list(inspect.signature(member).parameters)[1:] in real_signatures(theirs), name
                    compared += 1
                elif isinstance(member, property):
                    assert isinstance(theirs, property), name
    assert compared > 25


def test_enums_and_dims_behave_as_the_real_ones(modules):
    ours, real = modules
    for name, cls in vars(ours).items():
        if inspect.isclass(cls) and issubclass(cls, enum.Enum):
            assert all(int(getattr(getattr(real, name), member.name)) == int(member) for member in cls), name
    assert {dtype.name: dtype.itemsize for dtype in ours.DataType} == {
        name: dtype.itemsize for name, dtype in real.DataType.__members__.items()
    }
    assert hasattr(ours, "TensorFormat") == hasattr(real, "TensorFormat")
    for module in modules:
        assert module.TensorLocation.DEVICE and module.TensorIOMode.INPUT != 1
        assert module.Dims((1, 2)) == [1, 2] and tuple(module.Dims(())) == ()
        with pytest.raises(TypeError):
            _ = module.Dims((1, 2)) == module.Dims((1, 2))
        with pytest.raises(TypeError):
            type("Forgetful", (module.IOutputAllocator,), {"__init__": lambda self: None})()
