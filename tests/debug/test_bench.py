import numpy as np
import pytest

import engine_io as eio
from engine_io.debug import bench as module
from tests.runtime.models import INCREMENT, model

X = np.ones((2, 3), np.float32)


@pytest.fixture
def clocked(monkeypatch):
    """A clock that only runs move: 5 ms if bound, 7 ms from the engine's own memory, and else 10 ms or 1 s."""
    now, calls, run, bound_run = [0.0], [0], eio.Engine.run, eio.Binding.run

    def timed_run(self, feed, **options):
        calls[0] += "cast" in options
        now[0] += 0.007 if "location" in options else 1 if calls[0] % 50 == 0 else 0.010
        return run(self, feed, **options)

    def timed_binding(self):
        now[0] += 0.005
        return bound_run(self)

    monkeypatch.setattr(eio.Engine, "run", timed_run)
    monkeypatch.setattr(eio.Binding, "run", timed_binding)
    monkeypatch.setattr(module, "perf_counter", lambda: now[0])


def test_the_median_is_split_three_ways(trt, clocked):
    with eio.load_engine(trt.make_plan(INCREMENT)) as engine:
        timing = module.bench(engine, {"x": X}, runs=100, warmup=2)
    assert (timing.runs, timing.noise > 0) == (100, True)
    assert (timing.p50, timing.p90, timing.p99) == pytest.approx((0.010, 0.010, 1))
    assert (timing.copies, timing.compute, timing.overhead) == pytest.approx((0.003, 0.005, 0.002))
    assert timing.runs_per_second == pytest.approx(100 / (98 * 0.010 + 2))


def test_on_the_cpu_only_a_conversion_counts_as_a_copy(clocked):
    engine, done = eio.load_engine(model(INCREMENT).SerializeToString()), []
    assert module.bench(engine, {"x": X}, seconds=0.2, progress=done.append).copies == 0
    assert done == sorted(done)
    assert done[-1] == 1
    assert module.bench(engine, {"x": X.astype(float)}, runs=9, cast=True).copies == pytest.approx(0.003)


@pytest.mark.parametrize("options", [{"seconds": 0}, {"seconds": float("nan")}, {"seconds": float("inf")}, {"runs": 0}])
def test_a_timing_with_no_end_or_no_runs_is_refused(options):
    with pytest.raises(eio.ArgumentError, match="seconds must be"):
        module.bench(eio.load_engine(model(INCREMENT).SerializeToString()), {"x": X}, **options)
