"""Starting, forking and ending a process."""

import subprocess
import sys
from pathlib import Path


def run(code, *options):
    command = [sys.executable, "-m", "tests.doubles", "--tensorrt", "none", *options, "-c"]
    code = f"import os, sys, numpy as np, engine_io as eio\n{code}"
    done = subprocess.run([*command, code], cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_without_a_gpu_asking_for_one_says_why_and_the_cpu_works():
    code = """
for where in ("gpu", "cpu_pinned"):
    try: eio.empty((1,), location=where)
    except eio.DeviceError as error: print(error)
print(eio.full((), 2).item())
"""
    *errors, value = run(code, "--no-device").splitlines()
    assert [error.startswith("no usable GPU") for error in errors] == [True, True]
    assert value == "2.0"


def test_host_work_loads_no_cuda_and_no_rich():
    code = """
import sys, engine_io as eio
eio.split(eio.collate([eio.to({"x": eio.relayout(eio.full((1, 3, 2, 2), 1), "CHW4")}, "cpu")]), [1])
print(sorted({"cuda", "rich", "onnxruntime", "torch"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_forked_child_is_told_to_spawn_and_can_still_use_the_cpu():
    code = """
import warnings; warnings.simplefilter("ignore", DeprecationWarning)
image = np.ones((1, 3, 128, 128))
eio.relayout(image, "NHWC")
tensor = eio.to(np.ones(2), "gpu", stream=eio.Stream())
if not os.fork():
    try: eio.to(tensor, "cpu")
    except eio.DeviceError as error: print(error)
    del tensor
    print(eio.relayout(image, "NHWC").numpy().sum(), eio.full((2,), 0).numpy().sum(), flush=True)
    os._exit(0)
os.wait()
print(eio.to(tensor, "cpu").numpy().sum())
"""
    error, in_child, in_parent = run(code).splitlines()
    assert ('"spawn"' in error, in_child, in_parent) == (True, "49152.0 0.0", "2.0")


def test_exit_is_quiet_with_memory_alive_and_work_queued():
    code = """
kept = eio.to({"a": np.ones(9), "b": np.ones(2)}, "gpu", stream=eio.Stream()), eio.Event()
exported = kept[0]["a"].__dlpack__(), eio.empty((2,), location="cpu_pinned").numpy()
"""
    assert run(code) == ""
