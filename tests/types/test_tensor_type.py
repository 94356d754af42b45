import copy
import itertools
import pickle

import pytest

import engine_io as eio
from engine_io import DType, Layout, Location, TensorType


def test_every_type_is_interned_and_parses_back_in_any_case():
    for fields in itertools.product(Location, Layout, DType):
        kind = TensorType(*fields)
        assert TensorType.parse(str(kind)) is TensorType.parse(str(kind).lower()) is kind
    assert pickle.loads(pickle.dumps(kind)) is copy.deepcopy(kind) is kind
    with pytest.raises(AttributeError):
        kind.dtype = DType.BOOL


def test_the_text_is_canonical():
    assert str(TensorType("cpu", "any", "float32")) == "TensorType<X86, NCHW, F32>"
    assert str(TensorType("gpu", "hwc", "int32")) == "TensorType<CUDA, NHWC, I32>"
    assert str(TensorType("pinned", "nChw8c", "bf16")) == "TensorType<CUDA_HOST, CHW8, BF16>"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", ""),
        ("TensorType<", "tpu, nchw, f32>"),
        ("TensorType<x86 ", "nchw, f32>"),
        ("TensorType<x86, ", "\x1b[2J, f32>"),
        ("TensorType<x86, nchw, f32", ""),
        ("TensorType<x86, nchw, f32> ", "x"),
    ],
)
def test_an_error_points_at_its_column(before, after):
    with pytest.raises(eio.FormatError, match=f"at column {len(before) + 1}:") as caught:
        TensorType.parse(before + after)
    assert str(caught.value).endswith(f"\n  {' ' * len(before)}^")
    assert "\x1b" not in str(caught.value)


@pytest.mark.parametrize("unknown", ["cuda:1", "", None, 0, []])
def test_unknown_locations_and_layouts_are_refused(unknown):
    with pytest.raises(eio.LocationError, match="device="):
        Location.of(unknown)
    with pytest.raises(eio.ShapeError, match="NHWC"):
        Layout.of(unknown)


def test_a_memory_shape_gives_back_its_logical_shape():
    logical = (2, 5, 3, 3, 32)
    for layout in Layout:
        channels = logical[layout.channel_axis(5)]
        assert layout.logical_shape(layout.memory_shape(logical, DType.FP16), channels) == logical
    with pytest.raises(eio.ShapeError, match="1, 3 or 4 channels"):
        Layout.DLA_HWC4.memory_shape((1, 2, 4, 4), DType.FP16)


def test_a_spec_names_its_free_axes():
    assert str(eio.TensorSpec("x", DType.FP32, (-1, 3, -1), ("batch", None, None))) == "FP32 (batch, 3, ?)"
    assert str(eio.TensorSpec("x", DType.BOOL, (2,))) == "BOOL (2,)"
    assert str(eio.TensorSpec("x", DType.INT8, None)) == "INT8 (any rank)"
