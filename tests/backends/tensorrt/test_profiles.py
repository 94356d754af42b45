import pytest

import engine_io as eio
from engine_io.backends.tensorrt.profiles import Slot, complete, requests

TEXT = Slot((-1, -1), ("batch", "seq"))
SLOTS = {"ids": TEXT, "mask": TEXT, "scale": Slot((3,), (None,))}


def profiles(min_shapes=None, opt_shapes=None, max_shapes=None, profiles=None, slots=SLOTS):
    return [complete(request, slots) for request in requests((min_shapes, opt_shapes, max_shapes), profiles)]


@pytest.mark.parametrize(
    ("given", "ranges"),
    [
        ({"max_shapes": "ids:8x128,mask:8x128"}, [((1, 1), (8, 128), (8, 128))]),
        ({"max_shapes": {"mask": [8, 128], "scale": [3]}}, [((1, 1), (8, 128), (8, 128))]),
        ({"opt_shapes": "ids:2x0"}, [((1, 0), (2, 0), (2, 0))]),
        ({"min_shapes": "ids:0x4", "opt_shapes": "mask:2x9", "max_shapes": "ids:8x9"}, [((0, 4), (2, 9), (8, 9))]),
        ({"max_shapes": ["ids:8x1", "ids:1x64"]}, [((1, 1), (8, 1), (8, 1)), ((1, 1), (1, 64), (1, 64))]),
        ({"profiles": [{"ids": [(1, 2), (3, 4), (5, 6)]}]}, [((1, 2), (3, 4), (5, 6))]),
    ],
)
def test_what_is_left_out_comes_from_the_other_bounds_and_from_axes_of_one_name(given, ranges):
    assert profiles(**given) == [{"ids": each, "mask": each} for each in ranges]


def test_a_shape_input_is_given_its_values():
    slots = {"size": Slot.of((2,), (None,), is_shape_tensor=True), "n": Slot.of((), (), is_shape_tensor=True)}
    assert profiles(max_shapes={"size": (-1, 4), "n": (9,)}, slots=slots) == [
        {"size": ((-1, 1), (-1, 4), (-1, 4)), "n": ((1,), (9,), (9,))}
    ]
    with pytest.raises(eio.ShapeError, match="size:<VALUE>x<VALUE>,n:<VALUE>"):
        profiles(slots=slots)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({}, eio.ShapeError, "--max-shapes 'ids:<batch>x<seq>,mask:<batch>x<seq>'"),
        ({"min_shapes": "ids:1x1"}, eio.ShapeError, 'greatest shape of "ids", "mask"'),
        ({"max_shapes": "ids:8x8,masks:8x8"}, eio.TensorNameError, 'did you mean "mask"'),
        ({"max_shapes": "ids:8"}, eio.ShapeError, r'"ids".*<batch>x<seq>, got \(8,\)'),
        ({"max_shapes": "ids:8x8,scale:4"}, eio.ShapeError, r'"scale".*form 3, got \(4,\)'),
        ({"max_shapes": {"ids": (-1, 8)}}, eio.ShapeError, r"got \(-1, 8\)"),
        ({"min_shapes": "ids:1x9", "max_shapes": "ids:8x8"}, eio.ShapeError, '"ids", seq.*9, 8 and 8'),
        ({"opt_shapes": "ids:9x1", "max_shapes": "ids:8x8"}, eio.ShapeError, '"ids", batch.*1, 9 and 8'),
        ({"max_shapes": "ids:8x8,mask:4x8"}, eio.ShapeError, '"mask", batch: expected 8, as for input "ids", got 4'),
        ({"min_shapes": "ids:1x1", "max_shapes": ["ids:8x8"] * 2}, eio.ArgumentError, "1, 0 and 2 times"),
        ({"max_shapes": {"ids": (1.5, 8)}}, eio.ArgumentError, "max_shapes takes"),
        ({"max_shapes": (8, 8)}, eio.ArgumentError, "max_shapes takes"),
        ({"profiles": [{"ids": (8, 8)}]}, eio.ArgumentError, "min, opt, max"),
        ({"profiles": [{}], "max_shapes": "ids:8x8"}, eio.ArgumentError, "either"),
    ],
)
def test_a_mistake_is_named_before_anything_is_built(given, error, message):
    with pytest.raises(error, match=message):
        profiles(**given)
