"""Every kind of engine: profiles, host tensors, late shapes, small types, aliases and formats."""

import ml_dtypes
import numpy as np
import pytest

import engine_io as eio
from tests.backends.tensorrt.models import (
    ACCUMULATE,
    ALIAS,
    DOUBLE,
    NONZERO,
    RESHAPE,
    RESHAPE_PROFILE,
    SUBTRACT,
    TWO_PROFILES,
    assert_equal,
    rows,
    values,
)
from tests.doubles.tensorrt.formats import FORMATS

LOCATIONS = ["cpu", "cpu_pinned", "gpu"]


@pytest.mark.parametrize("graphs", [False, True])
def test_profiles_are_chosen_from_the_shapes_in_any_order(load, graphs):
    engine = load(DOUBLE, TWO_PROFILES, {"graphs": graphs})
    for start, count in enumerate(np.random.default_rng(0).integers(1, 9, 60).tolist()):
        assert_equal(engine.run({"x": rows(count, start)})["y"], 2 * rows(count, start))


def test_a_shape_that_no_profile_takes_is_refused_with_each_range(load):
    engine = load(DOUBLE, TWO_PROFILES)
    with pytest.raises(eio.ShapeError, match=r'(?s)"x".*1\.\.4.*3\.\.8'):
        engine.run({"x": rows(9)})
    assert_equal(engine.run({"x": rows(8)})["y"], 2 * rows(8))


def test_inputs_that_contradict_each_other_are_named_with_their_shapes(load):
    engine = load(SUBTRACT)
    assert_equal(engine.run({"b": rows(2), "a": rows(2, 5)})["y"], np.full((2, 3), 5, np.float32))
    with pytest.raises(eio.ShapeError, match=r'"a" \(1, 3\), "b" \(4, 3\).*must be equal'):
        engine.run({"a": rows(1), "b": rows(4)})
    assert_equal(engine.run({"b": rows(2), "a": rows(2, 6)})["y"], np.full((2, 3), 6, np.float32))


@pytest.mark.parametrize("location", LOCATIONS)
def test_a_shape_tensor_is_read_on_the_host_wherever_it_is_given(load, location):
    engine, x = load(RESHAPE, [RESHAPE_PROFILE], shape_inputs=["size"]), np.arange(6, dtype=np.float32)
    size = eio.empty((2,), "int64", location=location)
    for shape in [(2, 3), (3, 2), (2, 3), (6, 1)] * 3:
        eio.copy(size, np.array(shape))
        assert_equal(engine.run({"x": x, "size": size})["y"], x.reshape(shape))


def test_a_shape_tensor_takes_the_engines_width_and_is_held_to_its_profile(load):
    model = "g (int32[1] size) => (float[?] y) { wide = Cast<to = 7>(size) y = ConstantOfShape(wide) }"
    engine = load(model, [{"size": [(0,), (2,), (5,)]}], shape_inputs=["size"])
    assert [engine.run({"size": size})["y"].shape for size in ([3], np.array([5]), [0])] == [(3,), (5,), (0,)]
    with pytest.raises(eio.ShapeError, match=r'"size".*0\.\.5, got \(6,\)'):
        engine.run({"size": [6]})


def test_a_scalar_shape_tensor(load):
    model = (
        "g (int64 n) => (int64[?] y) { a = Constant<value_int = 0>() d = Constant<value_int = 1>() y = Range(a, n, d) }"
    )
    engine = load(model, [{"n": [(1,), (2,), (9,)]}], shape_inputs=["n"])
    assert_equal(engine.run({"n": 4})["y"], np.arange(4))


@pytest.mark.parametrize("location", LOCATIONS)
def test_an_output_on_the_host_belongs_to_the_caller(load, location):
    model = "g (float[n, 3] x) => (int64[2] size, float[n, 3] y) { size = Shape(x) y = Neg(x) }"
    engine = load(model, host_outputs=["size"])
    results = [(count, engine.run({"x": rows(count)}, location=location)) for count in (1, 2, 1, 1, 1, 5)]
    for count, result in results:
        assert result["size"].location is eio.Location.of(location)
        assert_equal(result["size"], np.array([count, 3]))
        assert_equal(result["y"], -rows(count))


@pytest.mark.parametrize("location", LOCATIONS)
def test_an_output_whose_shape_depends_on_data_has_no_leftovers(load, location):
    engine = load(NONZERO)
    feeds = [np.float32(x) for x in ([0, 5, 7], [0, 0, 0], [1, 1, 1], [0, 0, 2], [3, 0], [])]
    results = [engine.run({"x": x}, location=location) for x in feeds]
    for x, result in zip(feeds, results, strict=True):
        assert_equal(result["where"], np.array(np.nonzero(x)))
        assert_equal(result["y"], -x)


def test_a_data_dependent_output_may_be_unwanted_bound_or_given_a_place(load):
    engine, x = load(NONZERO), np.float32([0, 5, 7])
    assert list(engine.run({"x": x}, outputs=["y"])) == ["y"]
    where = eio.empty((1, 2), "int64", location="gpu")
    engine.run({"x": x}, out={"where": where})
    assert_equal(where, np.array([[1, 2]]))
    with pytest.raises(eio.ShapeError, match=r'"where".*\(1, 3\)'):
        engine.run({"x": x + 1}, out={"where": where})
    binding = engine.bind({"x": x})
    for new in ([1, 1, 1], [0, 0, 0], [0, 4, 0]):
        eio.copy(binding.inputs["x"], np.float32(new))
        assert_equal(binding.run()["where"], np.array(np.nonzero(new)))


@pytest.mark.parametrize("location", LOCATIONS)
def test_empty_tensors_get_addresses_of_their_own(load, location):
    engine = load(
        "g (float[n, 3] a, float[m, 3] b) => (float[?, 3] y, float[n, 3] z) { y = Concat<axis = 0>(a, b) z = Neg(a) }"
    )
    for n, m in [(0, 2), (0, 0), (2, 0)] * 3:
        result = engine.run(eio.to(eio.TensorMap({"a": rows(n), "b": rows(m)}), location), location=location)
        assert_equal(result["y"], np.concatenate([rows(n), rows(m)]))
        assert_equal(result["z"], -rows(n))


@pytest.mark.parametrize("location", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("onnx_type", "code", "dtype"),
    [
        ("int4", 22, ml_dtypes.int4),
        ("float4e2m1", 23, ml_dtypes.float4_e2m1fn),
        ("float8e4m3fn", 17, ml_dtypes.float8_e4m3fn),
        ("bfloat16", 16, ml_dtypes.bfloat16),
    ],
)
def test_small_types_go_in_and_come_out(load, onnx_type, code, dtype, location):
    engine = load(
        f"g ({onnx_type}[n] x) => (float[n] wide, {onnx_type}[n] y) "
        f"{{ wide = Cast<to = 1>(x) minus = Neg(wide) y = Cast<to = {code}>(minus) }}"
    )
    numbers = np.float32([1, -2, 3, 0, 6])  # an odd count, so that the last byte is half used
    x = eio.to(eio.cast(numbers, dtype), location)
    result = engine.run({"x": x}, location=location)
    assert_equal(result["wide"], numbers)
    assert result["y"].dtype is eio.DType.of(dtype) and result["y"].nbytes == x.nbytes
    assert_equal(eio.cast(result["y"], "fp32"), -numbers)


@pytest.mark.parametrize("source", LOCATIONS)
@pytest.mark.parametrize("location", LOCATIONS)
def test_an_aliased_output_does_not_change_the_input_unless_asked(load, source, location):
    engine, state = load(ACCUMULATE, aliases=ALIAS), eio.clone(rows(2), source)
    results = [engine.run({"state": state, "x": rows(2, step)}, location=location) for step in range(4)]
    assert_equal(state, rows(2))
    for step, result in enumerate(results):
        assert_equal(result["next"], rows(2) + rows(2, step))


@pytest.mark.parametrize("bound", [False, True])
def test_state_is_updated_in_place_once_a_run_with_graphs_too(load, bound):
    engine, state = load(ACCUMULATE, aliases=ALIAS), eio.full((2, 3), 0, "fp32", location="gpu")
    feed, out = {"state": state, "x": rows(2)}, {"next": state}
    run = engine.bind(feed, out).run if bound else lambda: engine.run(feed, out=out)
    for step in range(1, 8):
        assert run()["next"].ptr == state.ptr
        assert_equal(state, step * rows(2))


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        (lambda: rows(2), "CPU memory"),
        (lambda: eio.to(rows(3), "gpu")[1:], "multiple of 256"),
        (lambda: eio.to(rows(4), "gpu")[::2], "strided"),
    ],
)
def test_state_that_cannot_be_bound_where_it_is_is_an_error(load, state, reason):
    memory = state()
    with pytest.raises(eio.LocationError, match=f'"state".*{reason}'):
        load(ACCUMULATE, aliases=ALIAS).run({"state": memory, "x": rows(2)}, out={"next": memory})


def test_an_engine_on_the_second_gpu_takes_memory_from_the_first(sim, load):
    engine = load(DOUBLE, loading={"device": 1})
    for _ in range(3):
        result = engine.run({"x": eio.to(rows(2), "gpu")}, location="gpu")["y"]
        assert (engine.device, result.device) == (1, 1)
        assert_equal(result, 2 * rows(2))
        assert_equal(engine.run({"x": rows(2)})["y"], 2 * rows(2))


def formatted(name):
    """A model that tells its axes apart, and an input for it."""
    shape = (2, 3, 2, 5, 7) if "DHW" in name else (2, 3, 5, 7)
    kind = f"float16[n, {', '.join(map(str, shape[1:]))}]"
    model = f"g ({kind} x, {kind} plain) => ({kind} y, {kind} z) {{ y = Identity(plain) z = Neg(x) }}"
    return model, np.arange(1, 1 + np.prod(shape), dtype=np.float16).reshape(shape)


@pytest.mark.parametrize("location", ["cpu", "gpu"])
@pytest.mark.parametrize("name", FORMATS)
def test_ordinary_tensors_are_converted_to_and_from_each_format(load, name, location):
    model, x = formatted(name)
    engine = load(model, formats={"x": name, "y": name})
    for scale in (1, 2, 4):
        feed = eio.to(eio.TensorMap({"x": x * scale, "plain": x + scale}), location)
        result = engine.run(feed, location=location)
        assert_equal(result["y"], x + scale)
        assert_equal(result["z"], -x * scale)


def test_the_native_layout_is_bound_with_no_copy(sim, load):
    model, x = formatted("CHW16")
    engine = load(model, formats={"x": "CHW16", "y": "CHW16"})
    feed = {"x": eio.to(eio.relayout(x, "CHW16"), "gpu"), "plain": eio.to(x, "gpu")}
    y = eio.empty(x.shape, "fp16", location="gpu", layout="CHW16")
    with sim.counting() as calls:
        result = engine.run(feed, out={"y": y}, location="gpu")
    assert not [name for name in calls if name.startswith(("cuMemcpy", "cuLaunchKernel"))]
    assert_equal(result["z"], -x)
    np.testing.assert_array_equal(values(y), eio.relayout(x, "CHW16").numpy())


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("DHWC", "DLA_LINEAR", "DLA_HWC4")])
def test_the_lean_runtime_tells_formats_in_prose(trt, load, name):
    trt.use("lean")
    model, x = formatted(name)
    assert_equal(load(model, formats={"x": name}).run({"x": x, "plain": x})["z"], -x)


@pytest.mark.parametrize("name", ["DHWC", "DLA_LINEAR", "DLA_HWC4"])
def test_a_format_that_the_prose_leaves_open_is_refused_and_never_guessed(trt, load, name):
    trt.use("lean")
    with pytest.raises(eio.LoadError, match=r'which format tensor "x" has.*full tensorrt'):
        load(formatted(name)[0], formats={"x": name})


def test_each_profile_has_its_own_format(load):
    model = "g (int8[n, 3, 1, 2] x) => (int8[n, 3, 1, 2] y) { y = Neg(x) }"
    profiles = [{"x": [(n, 3, 1, 2)] * 3} for n in (1, 2)]
    engine = load(model, profiles, formats={"x": ["CHW4", "LINEAR"], "y": ["CHW32", "HWC16"]})
    for n in (1, 2) * 4:
        x = np.arange(6 * n, dtype=np.int8).reshape(n, 3, 1, 2)
        assert_equal(engine.run({"x": x})["y"], -x)
