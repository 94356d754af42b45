"""Each driver and TensorRT call is failed in turn; and the doubles catch the package when it is made to go wrong."""

import itertools

import numpy as np
import pytest

import engine_io as eio
from engine_io.backends.tensorrt.call import TensorRTCall
from engine_io.memory import inflight
from tests.backends.tensorrt.models import (
    ACCUMULATE,
    ALIAS,
    DOUBLE,
    NONZERO,
    RESHAPE,
    RESHAPE_PROFILE,
    TWO_PROFILES,
    assert_equal,
    rows,
    values,
)
from tests.doubles.cuda import status
from tests.doubles.plugin import assert_clean

CLEAR = (eio.DeviceError, eio.EngineError)
SIX = np.arange(6, dtype=np.float32)


def host_to_host(engine, step):
    count = (2, 8, 2, 2)[step % 4]
    assert_equal(engine.run({"x": rows(count, step)})["y"], 2 * rows(count, step))


def on_a_stream(engine, step):
    x = eio.to(rows(4, step), "gpu")[::2]
    assert_equal(engine.run({"x": x}, location="gpu", stream=eio.Stream())["y"], 2 * rows(4, step)[::2])


def data_dependent(engine, step):
    assert_equal(engine.run({"x": SIX - step})["where"], np.array(np.nonzero(SIX - step)))


def shape_tensor(engine, step):
    assert_equal(engine.run({"x": SIX + step, "size": [2, 3]})["y"], (SIX + step).reshape(2, 3))


def bound_state(engine, step):
    state = eio.to(rows(2, step), "gpu")
    binding = engine.bind({"state": state, "x": rows(2)}, {"next": state})
    for _ in range(3):
        binding.run()
    assert_equal(state, rows(2, step) + 3 * rows(2))


SCENARIOS = {
    # what is run: how often, and the plan
    host_to_host: (4, DOUBLE, {"profiles": TWO_PROFILES}),
    on_a_stream: (2, DOUBLE, {}),
    data_dependent: (2, NONZERO, {}),
    shape_tensor: (3, RESHAPE, {"profiles": [RESHAPE_PROFILE], "shape_inputs": ["size"]}),
    bound_state: (1, ACCUMULATE, {"aliases": ALIAS}),
}


def live_through(sim, plan, run, steps, **failure):
    """Load, run and close with one fault. Returns the call that failed, if any did, and the errors that were raised."""
    fault, errors, engine = sim.fail(**failure), [], None
    try:
        engine = eio.load_engine(plan)
        for step in range(steps):
            run(engine, step)
    except CLEAR as error:
        errors.append(error)
    hit = fault.hit
    sim.faults.clear()
    if hit and not sim.sticky:
        engine = engine or eio.load_engine(plan)
        for step in range(steps):
            run(engine, step)
    elif hit and engine:
        with pytest.raises(eio.DeviceError, match="the process must restart"):
            run(engine, 0)
    if engine:
        engine.close()
    return hit, [f"{type(error).__name__}: {error}" for error in errors]


@pytest.mark.parametrize("code", [None, status.ILLEGAL_ADDRESS], ids=["once", "sticky"])
@pytest.mark.parametrize("run", SCENARIOS, ids=lambda run: run.__name__)
def test_whichever_call_fails_the_error_is_clear_nothing_leaks_and_the_next_run_is_right(sim, trt, run, code):
    steps, model, options = SCENARIOS[run]
    plan, failed, raised = trt.make_plan(model, **options), set(), 0
    for nth in itertools.count(1):
        hit, errors = live_through(sim, plan, run, steps, nth=nth, status=code)
        if not hit:
            break
        for error in errors:
            assert ("must restart" if code else hit if hit.startswith("cu") else "TensorRT") in error, (nth, hit)
        failed.add(hit)
        raised += len(errors)
        try:
            assert_clean(sim)
        except AssertionError as error:
            raise AssertionError(f"after call {nth}, {hit}, failed: {error}") from None
        sim.reset()
    assert {"cuMemAlloc", "deserialize_cuda_engine", "execute_async_v3", "cuStreamSynchronize"} <= failed
    assert raised > 20


@pytest.mark.parametrize(
    "name", ["cuMemAlloc", "cuMemHostAlloc", "deserialize_cuda_engine", "create_execution_context"]
)
@pytest.mark.parametrize("run", SCENARIOS, ids=lambda run: run.__name__)
def test_memory_that_stays_out_is_reported_as_that_and_the_next_run_is_right(sim, trt, run, name):
    steps, model, options = SCENARIOS[run]
    plan, raised = trt.make_plan(model, **options), []
    for nth in itertools.count(1):
        hit, errors = live_through(sim, plan, run, steps, name=name, nth=nth, status=status.OUT_OF_MEMORY, times=99)
        if not hit:
            break
        raised += errors
        assert_clean(sim)
        sim.reset()
    assert raised and all(error.startswith("OutOfMemoryError") for error in raised), raised


def test_the_pools_cache_is_given_up_when_tensorrt_needs_the_memory(sim, load):
    eio.empty((2**20,), "uint8", location="gpu")
    sim.memory.capacity = sim.memory.used(0) + 100
    assert_equal(load(DOUBLE).run({"x": rows(1)})["y"], 2 * rows(1))


def test_without_its_wait_a_run_gives_wrong_numbers(sim, load, monkeypatch):
    engine = load(DOUBLE)
    with monkeypatch.context() as patch:
        patch.setattr(eio.Stream, "synchronize", lambda stream: None)
        assert np.isnan(engine.run({"x": rows(2)})["y"].numpy()).all()
    sim.drain()


def test_without_the_wait_for_the_callers_stream_a_run_races(sim, load, monkeypatch):
    engine, stream = load(DOUBLE), eio.Stream()
    x, source = eio.empty((2, 3), "fp32", location="gpu"), eio.to(rows(2), "cpu_pinned")
    stream.upload(x.ptr, source.ptr, source.nbytes)
    monkeypatch.setattr(eio.Stream, "wait", lambda stream, other: None)
    assert np.isnan(values(engine.run({"x": x}, stream=stream)["y"])).all()
    stream.synchronize()
    assert "races" in sim.take_violations()[0]


def test_a_misaligned_address_is_caught(sim, load, monkeypatch):
    engine, bind = load(DOUBLE), TensorRTCall.bind_input
    monkeypatch.setattr(TensorRTCall, "bind_input", lambda call, name, ptr: bind(call, name, ptr + 16))
    with pytest.raises(eio.EngineError, match="refused the address"):
        engine.run({"x": rows(2)})
    assert "not aligned" in sim.take_violations()[0]


def test_a_buffer_that_is_freed_early_is_caught(sim, load, monkeypatch):
    engine, leave = load(DOUBLE), inflight.leave
    with monkeypatch.context() as patch:
        patch.setattr(inflight, "leave", lambda stream, spans, held: leave(stream, spans, None))
        y = engine.run({"x": eio.to(rows(2), "gpu")}, location="gpu", stream=eio.Stream())["y"]
    eio.pool("gpu").empty_cache()
    sim.drain()
    assert "was freed while an engine's run was queued" in sim.take_violations()[0]
    del y
