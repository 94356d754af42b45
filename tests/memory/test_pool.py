import gc
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import engine_io as eio
from tests.places import assert_same


def test_memory_is_aligned_and_distinct_even_when_empty(location):
    tensors = [eio.empty((n,), "uint8", location) for n in (0, 0, 1, 1000)]
    tensors += eio.empty_map(
        {name: ((n,), "int4") for name, n in zip("abc", (0, 3, 0), strict=True)}, location
    ).values()
    assert len({tensor.ptr for tensor in tensors}) == 7
    assert not any(tensor.ptr % (64 if location == "cpu" else 256) for tensor in tensors)


@pytest.mark.parametrize("where", ["gpu", "cpu_pinned"])
def test_a_block_returns_with_its_last_view_and_is_reused(sim, where):
    view = eio.empty((100,), location=where)[:1]
    ptr = view.ptr
    assert eio.empty((100,), location=where).ptr != ptr
    del view
    with sim.counting() as calls:
        again = [eio.empty((99,), location=where) for _ in range(2)]
    assert ptr in [tensor.ptr for tensor in again]
    assert not calls


def test_ever_changing_sizes_keep_the_cache_under_its_limit(sim, monkeypatch):
    monkeypatch.setattr(eio.pool("gpu"), "limit", 2**20)
    for size in range(1000, 600_000, 7001):
        eio.empty((size,), "uint8", "gpu")
        assert sim.memory.used(0) <= 2**20
    eio.trim()
    assert sim.memory.used(0) == 0


def test_memory_in_use_on_a_stream_is_not_handed_out(sim):
    sim.patience = math.inf
    source = eio.full((64,), 1, location="gpu")
    ptr, result = source.ptr, eio.clone(source, stream=eio.Stream())
    del source
    assert eio.full((64,), 2, location="gpu").ptr != ptr
    assert_same(result, np.ones(64, "float32"))


def test_a_caller_far_ahead_of_the_gpu_holds_bounded_memory(sim):
    sim.patience, stream = math.inf, eio.Stream()
    for _ in range(400):
        eio.to(np.ones(8), "gpu", stream=stream)
    assert sim.memory.used(0) <= 300 * 512


def test_out_of_memory_frees_the_cache_and_garbage_first(sim):
    sim.memory.capacity = 2**20
    gc.disable()
    try:
        cycle = [eio.empty((400_000,), "uint8", "gpu")]
        cycle.append(cycle)
        del cycle
        eio.empty((300_000,), "uint8", "gpu")
        held = eio.empty((900_000,), "uint8", "gpu")
    finally:
        gc.enable()
    with pytest.raises(MemoryError, match="out of GPU memory"):
        eio.empty((900_000,), "uint8", "gpu")
    del held
    assert eio.full((900_000,), 1, "uint8", "gpu").nbytes == 900_000


def test_too_much_host_memory_is_our_error():
    with pytest.raises(eio.OutOfMemoryError, match="out of CPU memory"):
        eio.empty((2**60,), "uint8")


def test_threads_each_get_their_own_values_back(gpu):
    def work(number):
        stream = eio.Stream() if number % 2 else None
        for step in range(25):
            values = np.full((3, 5 + step), number)
            there = eio.to({"a": values, "b": values + 1}, "gpu", stream=stream)
            assert_same(eio.clone(there["b"].transpose(), stream=stream), values.T + 1)
        return there["a"]  # made on this thread, and freed on another

    with ThreadPoolExecutor(8) as threads:
        for number, tensor in enumerate(threads.map(work, range(8))):
            assert_same(tensor, np.full((3, 29), number))


def test_cpu_memory_has_no_pool():
    with pytest.raises(eio.LocationError, match="no pool"):
        eio.pool("cpu")
