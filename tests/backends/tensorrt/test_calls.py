"""How few calls a run makes, and when it is a CUDA graph."""

import numpy as np
import pytest

import engine_io as eio
from tests.backends.tensorrt.models import DOUBLE, NONZERO, RESHAPE, RESHAPE_PROFILE, TWO_PROFILES, assert_equal, rows
from tests.gpu_check.count_calls import calls_in_a_run
from tests.gpu_check.workload import feed_for, sums

PLAIN = {"cuMemcpyHtoDAsync": 1, "execute_async_v3": 1, "cuMemcpyDtoHAsync": 1, "cuStreamSynchronize": 1}
GRAPH = {"cuGraphLaunch": 1, "cuStreamSynchronize": 1}


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (3, 2), (60, 60)])
def test_a_run_is_four_calls_and_two_as_a_graph_whatever_the_number_of_tensors(sim, load, inputs, outputs, graphs):
    engine = load(sums(inputs, outputs), loading={"graphs": graphs})
    assert calls_in_a_run(sim, engine, feed_for(inputs)) == (GRAPH if graphs else PLAIN)
    sim.calls.clear()
    feed = feed_for(inputs, seed=1)
    result = engine.run(feed)
    assert sim.calls["cuCtxPushCurrent"] == 1
    for index in range(outputs):
        assert_equal(result[f"y{index}"], feed[f"x{index}"] + feed[f"x{inputs - 1}"])


@pytest.mark.parametrize("flavour", ["10.0", "lean", "rtx"])
@pytest.mark.parametrize("capturable", [False, True])
def test_each_flavour_uses_a_graph_where_it_can_and_plain_enqueue_where_not(sim, trt, load, flavour, capturable):
    trt.use(flavour)
    assert calls_in_a_run(sim, load(DOUBLE, capturable=capturable), {"x": rows(2)}) == (GRAPH if capturable else PLAIN)
    assert sim.calls["cuStreamBeginCapture"] == (0 if flavour == "rtx" and not capturable else 1)


def test_a_shape_tensor_with_unchanged_values_costs_no_call(sim, load):
    engine = load(RESHAPE, [RESHAPE_PROFILE], shape_inputs=["size"])
    assert calls_in_a_run(sim, engine, {"x": np.ones(6, np.float32), "size": [2, 3]}) == GRAPH


def test_a_data_dependent_engine_is_never_captured(sim, load):
    calls = calls_in_a_run(sim, load(NONZERO), {"x": np.float32([0, 1])})
    assert calls["execute_async_v3"] == 1 and not sim.calls["cuStreamBeginCapture"]
    assert sim.calls["set_output_allocator"] == 1


def test_graphs_are_kept_for_several_shapes_and_profiles(sim, load):
    engine, counts = load(DOUBLE, TWO_PROFILES), [1, 8, 2, 5]
    for count in counts * 4:
        engine.run({"x": rows(count)})
    with sim.counting() as calls:
        results = [engine.run({"x": rows(count, 7)}) for count in counts]
    assert calls == {name: len(counts) for name in GRAPH}
    for count, result in zip(counts, results, strict=True):
        assert_equal(result["y"], 2 * rows(count, 7))


def test_the_graphs_and_their_contexts_are_bounded_and_do_not_thrash(sim, load):
    engine = load(DOUBLE)
    for step, count in enumerate([*range(1, 41)] * 6):
        assert_equal(engine.run({"x": rows(count, step)})["y"], 2 * rows(count, step))
    assert sim.calls["cuGraphInstantiateWithFlags"] - sim.calls["cuGraphExecDestroy"] <= 16
    assert sum(getattr(each, "nbytes", 0) == 256 for each in sim.leaks()) <= 18  # the engine's own, and each context's
    assert sim.calls["cuStreamBeginCapture"] <= 40


def test_a_change_of_shape_tells_the_context_only_what_differs(sim, load):
    model = "g (float[n, 3] a, float[m, 3] b) => (float[n, 3] y, float[m, 3] z) { y = Neg(a) z = Neg(b) }"
    engine = load(model, loading={"graphs": False})
    for count in (1, 2):
        engine.run({"a": rows(count), "b": rows(4)})
    with sim.counting() as calls:
        engine.run({"a": rows(1), "b": rows(4)})
    assert calls == PLAIN | {"set_input_shape": 1}


@pytest.mark.parametrize("location", ["cpu", "gpu"])
def test_a_binding_becomes_a_graph(sim, load, location):
    binding = load(DOUBLE).bind({"x": eio.to(rows(2), location)}, location=location)
    for step in range(4):
        eio.copy(binding.inputs["x"], rows(2, step))
        with sim.counting() as calls:
            binding.run()
        assert_equal(binding.outputs["y"], 2 * rows(2, step))
    assert calls == GRAPH
