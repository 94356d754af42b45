import pickle

import numpy as np
import pytest
import torch

import engine_io as eio
from tests.places import assert_same, noise


def array_of(*elements, **options):
    array = eio.TensorArray(**options)
    for element in elements:
        array.append(element)
    return array


def test_what_goes_in_and_what_comes_out_is_a_copy(location):
    source = eio.full((2,), 1, location=location)
    array = array_of(source)
    eio.fill(source, 2)
    eio.fill(array.read(0), 3)
    eio.fill(array.to_tensor()[0], 4)
    assert array.read(0).location is source.location
    assert_same(array.read(-1), np.ones(2, "float32"))


def test_arrays_of_any_library_are_copied_too():
    sources = [np.ones(2, "float32"), torch.ones(2), np.ones(2, ">f4")]
    array = array_of(*sources)
    for source in sources:
        source[0] = 9
    assert_same(array.to_tensor()[0], np.ones(6, "float32"))


def test_writing_past_the_end_leaves_a_gap_that_cannot_be_read():
    array = eio.TensorArray()
    array.write(2, [2])
    assert len(array) == 3
    for use in (lambda: array.read(0), lambda: array.pop(0), array.to_tensor, lambda: list(array)):
        with pytest.raises(eio.BoundsError, match="element 0 was never written"):
            use()
    array.write(0, [0])
    array[-2] = [1]
    assert [element.item() for element in array] == [0, 1, 2]


def test_indexes_are_checked():
    array = array_of([1], [2])
    for use in (lambda: array.read(2), lambda: array.pop(-3), lambda: array.write(-3, [0]), eio.TensorArray().pop):
        with pytest.raises(IndexError, match="out of bounds"):
            use()
    with pytest.raises(eio.ShapeError, match="whole numbers"):
        array.read(0.0)
    with pytest.raises(eio.LimitError, match="gap"):
        array.write(10**12, [0])
    assert len(array) == 2


def test_pop_moves_later_elements_and_their_offsets_down():
    array = array_of([0], [1])
    array.append([2, 2, 2], lod=[0, 1, 3])
    array.append([3])
    assert (array.pop().item(), array.pop(-3).item()) == (3, 0)
    assert [array.lod(0), array.lod(1)] == [(), ((0, 1, 3),)]
    array.write(1, [4])
    assert array.lod(1) == ()


@pytest.mark.parametrize("lod", [[1, 3], [0, 2], [0, 2, 1, 3], [[0, 3], [0, 1, 3]], [[]]])
def test_offsets_that_do_not_cut_the_rows_are_refused(lod):
    array = eio.TensorArray()
    with pytest.raises(eio.ShapeError, match="rise from 0"):
        array.append([1, 2, 3], lod=lod)
    assert not len(array)


def test_a_dtype_refuses_others_and_is_given_to_python_numbers():
    array = array_of(np.ones(1, "int32"), [2], dtype="i32")
    for wrong in (np.ones(1, "int64"), eio.full((1,), 1), [0.5], np.float64(1)):
        with pytest.raises(eio.DTypeError, match="INT32"):
            array.append(wrong)
    assert_same(array.to_tensor()[0], np.array([1, 2], "int32"))


def test_like_keeps_all_but_the_values(location):
    array = eio.TensorArray()
    array.write(0, eio.full((3, 2), 1, "fp16", location), lod=[[0, 2], [0, 1, 3]])
    array.write(2, np.ones(2, "int8"))
    made = eio.TensorArray.like(array, 7.0)
    assert (len(made), made.lod(0), made.read(0).location) == (3, ((0, 2), (0, 1, 3)), array.read(0).location)
    assert_same(made.read(0), np.full((3, 2), 7, "float16"))
    assert_same(made.read(2), np.full(2, 7, "int8"))
    assert_same(array.read(2), np.ones(2, "int8"))


def test_joining_on_any_axis_matches_numpy(location):
    for axis in range(-3, 3):
        parts = [np.moveaxis(noise((extent, 2, 3), seed=extent), 0, axis) for extent in (2, 0, 1, 4)]
        joined, sizes = array_of(*(eio.to(part, location) for part in parts)).to_tensor(axis)
        assert joined.location is eio.Location.of(location)
        assert_same(joined, np.concatenate(parts, axis))
        assert_same(sizes.numpy(), np.array([2, 0, 1, 4], "int32"))
    parts = [noise((2, 3), seed=seed) for seed in range(4)]
    for axis, extent in [(0, 2), (1, 3), (2, 1), (-1, 1), (-3, 2)]:
        joined, sizes = array_of(*(eio.to(part, location) for part in parts)).to_tensor(axis, stack=True)
        assert_same(joined, np.stack(parts, axis))
        assert_same(sizes, np.full(4, extent, "int32"))


@pytest.mark.parametrize("width", [0, 3, 2000])
def test_many_steps_are_stacked_in_order(width):
    steps = noise((1000, width))
    assert_same(array_of(*steps).to_tensor(stack=True)[0], steps)


def test_scalars_and_four_bit_values_are_joined(location):
    scalars = array_of(*(eio.full((), n, "bf16", location) for n in range(3)))
    assert_same(eio.cast(scalars.to_tensor(stack=True)[0], "int8"), np.arange(3, dtype="int8"))
    odd = array_of(eio.cast([1, 2, 3], "int4", location), eio.cast([-4], "int4", location))
    assert_same(eio.cast(odd.to_tensor()[0], "int64"), [1, 2, 3, -4])


def test_elements_may_be_in_different_places(gpu):
    parts = [eio.full((1, 2), 1, location="gpu"), eio.full((1, 2), 2), eio.full((1, 2), 3, location="cpu_pinned")]
    for each in (parts, parts[::-1]):
        joined, _ = array_of(*each).to_tensor(1)
        assert joined.location is each[0].location
        assert_same(joined, np.hstack([eio.to(part, "cpu") for part in each]))


@pytest.mark.parametrize("layout", ["NHWC", "CHW4"])
def test_a_layout_outlives_a_join_along_the_batch(layout):
    values = noise((2, 3, 4, 5))
    for stack, parts in [(False, [values[:1], values[1:]]), (True, values)]:
        joined, _ = array_of(*(eio.relayout(part, layout) for part in parts)).to_tensor(stack=stack)
        assert_same(eio.relayout(joined, "NCHW"), values)


@pytest.mark.parametrize(
    ("elements", "options", "message"),
    [
        ([], {}, "empty"),
        ([np.ones((1, 2))] * 2 + [np.ones((1, 3))], {}, r"element 2 has shape \(1, 3\)"),
        ([np.ones(1), np.ones(2)], {"stack": True}, "element 1 .* must be equal"),
        ([np.ones((1, 1)), np.ones(1)], {"axis": 1}, "element 1"),
        ([np.ones(1), np.ones(1, "float32")], {}, "element 1 is FP32"),
        ([np.ones(1)], {"axis": 1}, "no axis 1"),
        ([1.0], {}, "no axis 0"),
        ([eio.empty((1, 3, 3, 3), layout="NHWC"), eio.empty((1, 3, 3, 3))], {}, "element 1 is in layout NCHW"),
        ([eio.empty((1, n, 1, 1), layout="CHW4") for n in (3, 4)], {}, r"element 1 .* \(4, 1, 1\)"),
    ],
)
def test_what_cannot_be_joined_names_the_element(elements, options, message):
    with pytest.raises(eio.EngineIOError, match=message):
        array_of(*elements).to_tensor(**options)


def test_an_array_can_be_pickled():
    again = pickle.loads(pickle.dumps(array_of([1], [2], dtype="int8")))
    assert_same(again.to_tensor()[0], np.array([1, 2], "int8"))
