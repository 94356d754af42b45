"""`out=`, state and `bind`, on every backend."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import engine_io as eio
from tests.runtime.models import INCREMENT, NONZERO, SCATTER, SUBTRACT, TWO_OUTPUTS, identity, model
from tests.runtime.test_run import OFTEN, host, rows

ALIASED = {"aliases": {"present": "past"}}


@pytest.mark.parametrize("location", ["cpu", "cpu_pinned", "gpu"])
@pytest.mark.parametrize("view", [np.s_[:2], np.s_[1:3], np.s_[::2], np.s_[3:1:-1]])
def test_out_is_written_and_its_neighbours_are_not(load, location, view):
    engine, expected = load(INCREMENT), np.zeros((4, 3), np.float32)
    memory = eio.full((4, 3), 0, "fp32", location)
    for start in OFTEN:
        result = engine.run({"x": rows(2, start)}, out={"y": memory[view]})
        expected[view] = rows(2, start) + 1
        assert_array_equal(host(memory), expected)
        assert result["y"].ptr == memory[view].ptr


def test_outputs_that_out_leaves_unnamed_are_still_the_callers(load):
    engine, twice = load(TWO_OUTPUTS), np.zeros(1, np.float32)
    results = [engine.run({"x": [step]}, out={"twice": twice}) for step in OFTEN]
    assert ([result["minus"].item() for result in results], twice[0]) == ([-step for step in OFTEN], 22)


def test_interleaved_targets_do_not_count_as_overlapping(load):
    both = np.zeros((2, 2), np.float32)
    load(TWO_OUTPUTS).run({"x": [1, 2]}, out={"twice": both[:, 0], "minus": both[:, 1]})
    assert both.tolist() == [[2, -1], [4, -2]]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (lambda x: {"twice": np.zeros(3, np.float32)}, r'"twice".*\(2,\).*\(3,\)'),
        (lambda x: {"twice": np.zeros((2, 1), np.float32)}, '"twice".*axes'),
        (lambda x: {"twice": np.zeros(2)}, '"twice".*FP32.*FP64'),
        (lambda x: {"twice": np.frombuffer(bytes(8), np.float32)}, '"twice".*read-only'),
        (lambda x: {"thrice": np.zeros(2, np.float32)}, 'no output named "thrice"'),
        (lambda x: {"twice": x[1:3]}, '"twice".*overlaps input "x"'),
        (lambda x: {"twice": x[1::-1]}, '"twice".*overlaps input "x"'),
        (lambda x: {"twice": x[2:], "minus": x[2:]}, "overlaps output"),
    ],
)
def test_a_target_that_cannot_be_right_is_refused(load, out, message):
    engine, memory = load(TWO_OUTPUTS), np.arange(4, dtype=np.float32)
    with pytest.raises(eio.EngineIOError, match=message):
        engine.run({"x": memory[:2]}, out=out(memory))
    assert memory.tolist() == [0, 1, 2, 3]


def test_a_target_for_a_shape_that_depends_on_values_must_fit(load):
    engine = load(NONZERO)
    y = eio.empty((1, 2), "int64", engine.location)
    assert host(engine.run({"x": [0, 5, 7]}, out={"y": y})["y"]).tolist() == [[1, 2]]
    with pytest.raises(eio.ShapeError, match=r"\(1, 3\).*\(1, 2\)"):
        engine.run({"x": [1, 5, 7]}, out={"y": y})


@pytest.mark.parametrize("where", ["cpu", "gpu"])
@pytest.mark.parametrize("location", ["cpu", "gpu"])
def test_a_run_never_changes_an_input_that_the_engine_would_update(load, where, location):
    engine, past = load(SCATTER, ALIASED), eio.full((4,), 1, "fp32", where)
    feed = {"past": past, "at": [[2]], "value": [5]}
    binding = engine.bind(feed, location=location)
    for _ in OFTEN:
        assert host(engine.run(feed, location=location)["present"]).tolist() == [1, 1, 6, 1]
        assert host(engine.run(feed, outputs=["total"], location=location)["total"]) == 9
        assert host(binding.run()["present"]).tolist() == [1, 1, 6, 1]
    assert host(past).tolist() == host(binding.inputs["past"]).tolist() == [1] * 4


def test_state_is_updated_once_a_run(load):
    engine = load(SCATTER, ALIASED)
    state = eio.full((4,), 0, "fp32", engine.location)
    feed, out = {"past": state, "at": [[2]], "value": [1]}, {"present": state}
    assert ("present", "in place") in [(row.name, row.action) for row in engine.explain(feed, out=out)]
    binding = engine.bind(feed, out=out)
    for step in OFTEN:
        assert engine.run(feed, out=out)["total"].item() == 2 * step + 1
        assert binding.run()["total"].item() == 2 * step + 2
    assert host(state).tolist() == [0, 0, 24, 0]


def test_state_is_right_even_where_the_operator_cannot_work_in_place(load):
    engine = load("g (float[40,40] x) => (float[40,40] y) { y = Transpose(x) }")
    expected = np.arange(1600, dtype=np.float32).reshape(40, 40)
    state = eio.clone(expected, engine.location)
    binding = engine.bind({"x": state}, out={"y": state})
    for run in [binding.run] * 5 + [lambda: engine.run({"x": state}, out={"y": state})] * 12:
        run()
        expected = expected.T
        assert_array_equal(host(state), expected)


def test_state_that_would_have_to_be_staged_is_refused(load):
    engine = load(SCATTER, ALIASED)
    elsewhere = "cpu" if engine.backend == "tensorrt" else "gpu"
    for state, why in [
        (eio.empty(8, "fp32", engine.location)[::2], "strided"),
        (eio.empty(4, "fp32", elsewhere), "memory"),
    ]:
        with pytest.raises(eio.LocationError, match=f'"past" is updated in place.*{why}'):
            engine.run({"past": state, "at": [[2]], "value": [1]}, out={"present": state})


@pytest.mark.parametrize("location", ["cpu", "cpu_pinned", "gpu"])
@pytest.mark.parametrize("where", ["cpu", "cpu_pinned", "gpu"])
@pytest.mark.parametrize("count", [0, 2, 30000])
def test_a_binding_keeps_its_memory(load, where, location, count):
    engine = load(INCREMENT, {"profiles": [{"x": ((0, 3), (2, 3), (30000, 3))}]})
    binding = engine.bind({"x": eio.to(rows(count), where)}, location=location)
    x, y = binding.inputs["x"], binding.outputs["y"]
    for start in range(5):
        eio.copy(x, rows(count, start))
        assert binding.run()["y"] is y
        assert_array_equal(host(y), rows(count, start) + 1)


def test_a_binding_copies_arrays_and_shares_tensors(load):
    engine = load(SUBTRACT)
    a, b = rows(1, 5), eio.clone(rows(1), engine.location)
    binding = engine.bind({"a": a, "b": b})
    a[:] = 100
    eio.fill(b, 1)
    assert binding.run()["y"].numpy().tolist() == [[4, 5, 6]]
    with pytest.raises(eio.ArgumentError, match="fixed memory"):
        binding.inputs["a"] = a


def test_a_binding_converts_its_feed_once(load):
    binding = load(identity("int32")).bind({"x": np.array([1, 2])[::-1]})
    assert (binding.inputs["x"].dtype, binding.run()["y"].numpy().tolist()) == (eio.DType.INT32, [2, 1])


def test_a_binding_keeps_its_tensors_alive_and_then_lets_them_go(load):
    engine = load(INCREMENT)
    x = eio.clone(rows(2), engine.location)
    owner, binding = weakref.ref(x.owner), engine.bind({"x": x})
    del x
    gc.collect()
    for _ in OFTEN:
        eio.full((2, 3), -1, "fp32", engine.location)
        assert_array_equal(binding.run()["y"].numpy(), rows(2) + 1)
    del binding
    assert owner() is None


def test_a_run_holds_on_to_nothing_of_the_callers(load):
    engine = load(INCREMENT, {"profiles": [{"x": ((0, 3), (2, 3), (30000, 3))}]})
    for _ in OFTEN:
        x, y = eio.clone(rows(30000), engine.location), eio.empty((30000, 3), "fp32", engine.location)
        owners = [weakref.ref(x.owner), weakref.ref(y.owner)]
        engine.run({"x": x}, out={"y": y})
        del x, y
        assert [owner() for owner in owners] == [None, None]


@pytest.mark.parametrize("location", ["cpu", "gpu"])
@pytest.mark.parametrize("first", [[0, 5, 7], [0, 0, 0]])
def test_a_binding_follows_a_shape_that_depends_on_values(load, first, location):
    binding = load(NONZERO).bind({"x": first}, location=location)
    for x in [[0, 5, 7], [3, 0, 7], [0, 0, 0], [1, 1, 1], [0, 5, 7]]:
        binding.inputs["x"].numpy()[:] = x
        assert host(binding.run()["y"]).tolist() == [np.nonzero(x)[0].tolist()]


def test_bindings_and_runs_do_not_disturb_each_other(load):
    engine = load(INCREMENT)
    bindings = [engine.bind({"x": rows(count)}) for count in range(1, 40)]
    for _ in range(4):
        for count, binding in enumerate(bindings, 1):
            assert_array_equal(binding.run()["y"].numpy(), rows(count) + 1)
            assert_array_equal(engine.run({"x": rows(count, 7)})["y"].numpy(), rows(count, 7) + 1)


@pytest.mark.parametrize("location", ["cpu", "gpu"])
def test_a_run_waits_for_the_stream_that_fills_its_input(load, location):
    engine, filling, running = load(INCREMENT), eio.Stream(), eio.Stream()
    x, results = eio.full((2, 3), -1, "fp32", "gpu"), []
    for start in OFTEN:
        eio.copy(x, rows(2, start), stream=filling)
        results.append(engine.run({"x": x}, location=location, stream=running if start % 2 else None))
        results.append(engine.run({"x": rows(2, start)}, location=location, stream=running))
    for at, result in enumerate(results):
        assert_array_equal(host(result["y"]), rows(2, at // 2) + 1)


@pytest.mark.parametrize("form", [eio.as_tensor, np.asarray])
def test_a_pinned_input_is_read_after_the_stream_has_filled_it(load, form):
    engine, stream = load(INCREMENT), eio.Stream()
    x, source = eio.full((2, 3), -1, "fp32", "cpu_pinned"), eio.to(rows(2), "gpu")
    stream.download(x.ptr, source.ptr, x.nbytes)
    assert_array_equal(engine.run({"x": form(x)}, stream=stream)["y"].numpy(), rows(2) + 1)


def test_a_bound_output_is_not_rewritten_while_an_upload_reads_it(load):
    binding, stream = load(INCREMENT).bind({"x": rows(2)}, location="cpu_pinned"), eio.Stream()
    uploads = []
    for start in range(5):
        eio.copy(binding.inputs["x"], rows(2, start))
        uploads.append(eio.to(binding.run()["y"], "gpu", stream=stream))
    for start, y in enumerate(uploads):
        assert_array_equal(host(y), rows(2, start) + 1)


def test_a_target_on_another_gpu_is_reached_from_the_callers_stream(load, sim):
    y = eio.empty((2, 3), "fp32", "gpu", device=1)
    load(INCREMENT).run({"x": eio.to(rows(2), "gpu")}, out={"y": y}, stream=eio.Stream())
    assert_array_equal(host(y), rows(2) + 1)


def test_a_tensor_is_never_taken_for_a_stream_or_a_new_feed(load):
    binding = load(INCREMENT).bind({"x": rows(2)})
    for slip in (rows(2), eio.as_tensor(rows(2))):
        with pytest.raises(eio.ArgumentError, match="stream"):
            binding.run(slip)
    with pytest.raises(AttributeError):
        binding.inputs = {"x": rows(2)}


def test_a_binding_from_the_host_to_the_gpu_becomes_a_graph(sim, trt):
    plan = trt.make_plan(model(INCREMENT), [{"x": ((0, 3), (2, 3), (30000, 3))}])
    with eio.load_engine(plan) as engine:
        binding = engine.bind({"x": rows(30000)}, location="gpu")
        for _ in range(3):
            binding.run()
        with sim.counting() as calls:
            binding.run()
        assert calls == {"cuGraphLaunch": 1, "cuStreamSynchronize": 1}
        assert_array_equal(host(binding.outputs["y"]), rows(30000) + 1)


def test_no_tensor_can_be_taken_out_of_a_binding(load):
    binding = load(INCREMENT).bind({"x": rows(2)})
    for remove in (lambda m: m.pop("y"), lambda m: m.popitem(), lambda m: m.clear()):
        with pytest.raises(eio.ArgumentError, match="bound to fixed memory"):
            remove(binding.run())
    assert binding.run()["y"].tolist() == (rows(2) + 1).tolist()
