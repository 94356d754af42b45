import json
import os
import subprocess
import sys

import pytest

from tests.backends.tensorrt.models import DOUBLE, TWO_PROFILES
from tests.doubles.tensorrt.real import RealTensorRT


def gpu_check(root, *args, **environment):
    environment = os.environ | {"PYTHON": sys.executable, **environment}
    done = subprocess.run([root / "scripts" / "gpu-check", *args], env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout, json.loads(done.stdout.splitlines()[-1])


def test_with_no_gpu_it_fails_and_never_simulates_one_unasked(pytestconfig):
    status, out, summary = gpu_check(pytestconfig.rootpath, CUDA_VISIBLE_DEVICES="")
    assert (status, summary["mode"], summary["passed"], summary["failed"]) == (1, "gpu", 0, 1)
    assert "no usable GPU" in out and "--simulated" in out


@pytest.mark.heavy
def test_over_the_doubles_every_step_runs_and_the_calls_are_counted(pytestconfig):
    status, out, summary = gpu_check(pytestconfig.rootpath, "--simulated")
    assert (status, summary["mode"], summary["failed"]) == (0, "simulated", 0), out
    assert (summary["calls_per_run"], summary["calls_per_graph_run"]) == (4, 2) and summary["passed"] > 200
    assert "notify_shape((1, 2))" in out and "60 in, 60 out, as a graph" in out


def test_where_tensorrt_is_installed_the_tests_get_real_plans(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    real = RealTensorRT("tensorrt_rtx")
    assert real.make_plan(DOUBLE)[:4] == real.make_plan(DOUBLE, TWO_PROFILES)[:4] == b"vtrt"
