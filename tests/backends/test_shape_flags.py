import pytest

from engine_io.backends.shape_flags import format_shapes, parse_shapes
from engine_io.errors import ArgumentError, LimitError


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("ids:1x128,mask:1x128", {"ids": (1, 128), "mask": (1, 128)}),
        (" ids : 1 X 128 , n:0, ", {"ids": (1, 128), "n": (0,)}),
        ("input:0:1x3,'input:1':2", {"input:0": (1, 3), "input:1": (2,)}),
        ('"a,b":4,scale:scalar', {"a,b": (4,), "scale": ()}),
        ("", {}),
    ],
)
def test_shapes_are_read_as_trtexec_spells_them_and_written_back(text, shapes):
    assert parse_shapes(text) == shapes
    assert parse_shapes(format_shapes(shapes)) == shapes


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1x128", "NAME:SHAPE"),
        ("ids=1x128", "NAME:SHAPE"),
        ("ids:1,128", 'NAME:SHAPE.*"ids:1,128"'),
        (":1x2", "NAME:SHAPE"),
        ("ids:", '"ids".*joined by x'),
        ("ids:-1x128", '"ids".*"-1x128"'),
        ("ids:1.5", '"ids".*whole numbers'),
        ("ids:1,ids:2", "two shapes"),
    ],
)
def test_a_mistyped_shape_names_the_cause(text, cause):
    with pytest.raises(ArgumentError, match=cause):
        parse_shapes(text)


@pytest.mark.parametrize("shape", ["9" * 5000, "x".join("1" * 33), str(2**63)], ids=["digits", "rank", "extent"])
def test_a_shape_past_the_limits_is_refused(shape):
    with pytest.raises(LimitError):
        parse_shapes(f"ids:{shape}")
