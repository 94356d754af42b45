"""A file that is large enough to be mapped, and that someone writes over."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import engine_io as eio
from engine_io.ops.files.contents import MAPPED_FROM
from tests.serve.client import until

VALUES = np.arange(MAPPED_FROM // 4, dtype=np.int32)
WRITERS = {
    ".npy": np.save,
    ".npz": lambda path, values: np.savez(path, x=values),
    ".safetensors": lambda path, values: safetensors.numpy.save_file({"x": values}, path),
}


@pytest.fixture(autouse=True)
def leases(tmp_path):
    (probe := tmp_path / "probe").touch()
    with probe.open() as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            pytest.skip("this file system grants no leases")


@pytest.mark.parametrize("suffix", WRITERS)
def test_its_tensors_keep_their_values_and_the_callers_changes(tmp_path, suffix):
    WRITERS[suffix](path := tmp_path / f"x{suffix}", VALUES)
    first, second = (eio.load_tensors(path)["x"].numpy() for _ in range(2))
    second[5] = -1
    WRITERS[suffix](path, -VALUES)
    assert np.array_equal(first, VALUES) and np.flatnonzero(second != VALUES).tolist() == [5]
    assert np.array_equal(eio.load_tensors(path)["x"].numpy(), -VALUES)


def test_numpy_can_save_a_tensor_over_the_file_that_it_came_from(tmp_path):
    np.save(path := tmp_path / "x.npy", VALUES)
    np.save(path, eio.load_tensors(path)["x"].numpy())
    assert np.array_equal(np.load(path), VALUES)


def test_another_process_can_empty_the_file(tmp_path):
    np.save(path := tmp_path / "x.npy", VALUES)
    loaded = eio.load_tensors(path)["x"]
    subprocess.run([sys.executable, "-c", "import sys; open(sys.argv[1], 'wb')", path], check=True)
    assert path.stat().st_size == 0 and np.array_equal(loaded.numpy(), VALUES)


def test_nothing_is_left_of_mappings_that_were_dropped(tmp_path):
    np.save(path := tmp_path / "x.npy", VALUES)

    def held():
        descriptors = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
        return descriptors.count(str(path.resolve())), Path("/proc/self/maps").read_text().count(str(path.resolve()))

    loaded = [eio.load_tensors(path) for _ in range(20)]
    assert held() == (20, 20)
    del loaded
    until(lambda: held() == (0, 0))
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))  # which a lease would refuse


def test_a_forked_child_that_drops_the_tensors_leaves_the_parents_safe(tmp_path):
    script = """
import os, sys, numpy as np, engine_io as eio
loaded = eio.load_tensors(sys.argv[1])
if not os.fork():
    del loaded
    sys.exit()
os.wait()
np.save(sys.argv[1], [0])
print(loaded["x"][-1].item())
"""
    np.save(path := tmp_path / "x.npy", VALUES)
    assert int(subprocess.check_output([sys.executable, "-c", script, path])) == VALUES[-1]
