import itertools

import ml_dtypes
import numpy as np
import pytest

import engine_io as eio
from tests.places import assert_same, noise

PLACES = [("cpu", 0), ("cpu_pinned", 0), ("gpu", 0), ("gpu", 1)]
VIEWS = [lambda a: a[:2], lambda a: a[::-2], lambda a: a.reshape(6, 4).transpose()[1:3]]


def mixed():
    arrays = {"a": noise((3, 5)), "empty": noise((0, 2)), "large": noise((2**17,)), "scalar": noise((), "int8")}
    return arrays | {"strided": noise((4, 6), "int16").T[::-1], "bf16": noise((7,), ml_dtypes.bfloat16)}


@pytest.mark.parametrize("queued", [False, True])
def test_any_view_is_copied_between_any_two_places(sim, queued):
    for (here, there), (take, put) in itertools.product(
        itertools.product(PLACES, repeat=2), itertools.product(VIEWS, repeat=2)
    ):
        source, expected = noise((4, 6), seed=1), noise((4, 6), seed=2)
        target = eio.clone(expected, *there)
        stream = eio.Stream(there[1] if there[0] == "gpu" else here[1]) if queued else None
        eio.copy(put(target), take(eio.clone(source, *here)), stream)
        put(expected)[...] = take(source)
        assert_same(target, expected)


def test_overlapping_copies_read_the_old_values(location):
    for dst, src in [(np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:]), (np.s_[:], np.s_[::-1]), (np.s_[:], np.s_[:])]:
        expected = np.arange(20_000)
        tensor = eio.clone(expected, location)
        eio.copy(tensor[dst], tensor[src])
        expected[dst] = expected[src].copy()
        assert_same(tensor, expected)


def test_four_bit_views_are_copied(location):
    values = np.arange(16).reshape(4, 4)
    source, target = eio.cast(values, "uint4", location), eio.full((4, 4), 0, "uint4", location)
    eio.copy(target[:2, 2:], source[::-2, :2])
    expected = np.zeros((4, 4), "int64")
    expected[:2, 2:] = values[::-2, :2]
    assert_same(eio.cast(target, "int64"), expected)


def test_a_host_source_may_change_as_soon_as_a_queued_copy_returns(gpu):
    source, stream = np.ones(4), eio.Stream()
    moved = [eio.to(source, "gpu", stream=stream), eio.to({"a": source, "b": source}, "gpu", stream=stream)["b"]]
    source[:] = 2
    for tensor in moved:
        assert_same(tensor, np.ones(4))


def test_pinned_memory_is_read_after_what_the_callers_stream_holds(gpu):
    sevens, stream = eio.full((8,), 7, "uint8", "gpu"), eio.Stream()
    for key in (np.s_[:], np.s_[::2]):
        pinned = eio.full((8,), 0, "uint8", "cpu_pinned")
        stream.download(pinned.ptr, sevens.ptr, 8)
        assert_same(eio.to({"a": pinned[key], "b": np.ones(2)}, "gpu", stream=stream)["a"], sevens[key])


def test_work_on_another_stream_is_waited_for(gpu):
    first = eio.to(np.arange(4), "gpu", stream=eio.Stream())
    second = eio.clone(first, stream=eio.Stream())
    eio.fill(first, 0, stream=eio.Stream())
    assert_same(second, np.arange(4))


def test_to_copies_only_what_is_elsewhere_and_clone_always(location):
    tensor = eio.full((1, 3, 2, 2), 1, location=location, layout="CHW4")
    assert eio.to(tensor, location) is eio.to({"x": tensor}, location)["x"] is tensor
    for copied in (eio.clone(tensor), eio.to({"x": tensor}, "cpu")["x"]):
        assert (copied.layout, copied.logical_shape) == (eio.Layout.CHW4, (1, 3, 2, 2))
    assert eio.clone(tensor).ptr != tensor.ptr


def test_clone_takes_what_cannot_be_adopted():
    assert_same(eio.clone(np.array([1, 2], ">i4")), np.array([1, 2], "int32"))
    assert_same(eio.clone([[1.5], [2]]), np.array([[1.5], [2.0]]))
    assert_same(eio.clone(np.array([(1, 2), (3, 4)], "i1, i4")["f1"]), np.array([2, 4], "int32"))


def test_a_map_moves_between_any_two_places(sim):
    arrays = mixed()
    for here, there in itertools.product(PLACES, repeat=2):
        moved = eio.to(eio.to(arrays | {"absent": None}, *here), *there)
        assert list(moved) == list(arrays)
        for name, array in arrays.items():
            assert moved[name].location is eio.Location.of(there[0])
            assert there[0] != "gpu" or (moved[name].device, moved[name].ptr % 256) == (there[1], 0)
            assert_same(moved[name], array)


def test_a_map_from_many_places_arrives_whole(sim):
    arrays = mixed()
    for shift, there in itertools.product(range(4), PLACES):
        places = itertools.cycle(PLACES[shift:] + PLACES[:shift])
        scattered = {name: eio.to(array, *next(places)) for name, array in arrays.items()}
        scattered["view"] = scattered["a"].transpose()
        for name, tensor in eio.to(scattered, *there).items():
            assert_same(tensor, arrays.get(name, arrays["a"].T))


def test_sixty_tensors_cross_the_bus_in_one_copy_each_way(sim):
    arrays = {f"t{n}": noise((n + 1, 3), seed=n) for n in range(60)}
    eio.to(eio.to(arrays, "gpu"), "cpu")
    with sim.counting() as calls:
        back = eio.to(eio.to(arrays, "gpu"), "cpu")
    assert calls == {"cuMemcpyHtoDAsync": 1, "cuMemcpyDtoHAsync": 1, "cuStreamSynchronize": 2}
    for name, array in arrays.items():
        assert_same(back[name], array)


def test_a_large_upload_is_staged_in_bounded_memory(sim, monkeypatch):
    monkeypatch.setattr("engine_io.ops.transfer.MOST_STAGED", 2**20)
    arrays = {f"t{n}": noise((2**17,), seed=n) for n in range(12)}
    moved = eio.to(arrays, "gpu")
    assert eio.pool("cpu_pinned").cached_bytes <= 2**21
    for name, array in arrays.items():
        assert_same(moved[name], array)


def test_whichever_driver_call_fails_the_error_is_ours_and_the_next_copy_works(sim):
    arrays = mixed()
    for nth in itertools.count(1):
        eio.trim()
        fault = sim.fail(nth=nth)
        try:
            back = eio.to(eio.to(arrays, "gpu"), "cpu")
        except eio.DeviceError:
            back = eio.to(eio.to(arrays, "gpu"), "cpu")
        for name, array in arrays.items():
            assert_same(back[name].numpy(), array)
        if not fault.hit:
            break
    assert nth > 8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eio.copy(np.ones(2, "float32"), np.ones(2)), r"FP64 into FP32.*engine_io\.cast"),
        (lambda: eio.copy(np.ones((2, 3)), np.ones(3)), r"shape \(3,\) into shape \(2, 3\)"),
        (lambda: eio.copy(b"ab", np.ones(2, "uint8")), "read-only"),
        (lambda: eio.copy(np.float64(1), np.float64(2)), "read-only"),
        (lambda: eio.copy([0.0], [1.0]), "cannot adopt list"),
        (lambda: eio.copy(np.lib.stride_tricks.as_strided(np.ones(1), (2,), (0,)), np.ones(2)), "share memory"),
        (lambda: eio.copy(*(eio.empty((1, 3, 3, 3), layout=each) for each in ("NCHW", "NHWC"))), "relayout"),
        (lambda: eio.to({"x": "text"}, "cpu"), 'tensor "x"'),
        (lambda: eio.to(np.ones(1), "cuda:0"), "device="),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(eio.EngineIOError, match=message):
        call()


def test_python_numbers_are_copied_in_the_type_of_the_target():
    eio.copy(target := eio.empty((2,), "int8"), [1, 2])
    with pytest.raises(eio.DTypeError, match=r"1\.5"):
        eio.copy(target, [1.5, 2])
    assert target.tolist() == [1, 2]
