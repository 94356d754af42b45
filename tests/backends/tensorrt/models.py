"""Small models in ONNX's text syntax, and what the tests do with all of them."""

import numpy as np

import engine_io as eio
from tests.doubles.tensorrt.graph import as_model

DOUBLE = "g (float[n, 3] x) => (float[n, 3] y) { y = Add(x, x) }"
SUBTRACT = "g (float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Sub(a, b) }"
NONZERO = "g (float[n] x) => (int64[1, ?] where, float[n] y) { where = NonZero(x) y = Neg(x) }"
RESHAPE = "g (float[n] x, int64[2] size) => (float[?, ?] y) { y = Reshape(x, size) }"
RESHAPE_PROFILE = {"x": [(1,), (6,), (24,)], "size": [(1, 1), (2, 3), (6, 6)]}
ACCUMULATE = (
    "g (float[n, 3] state, float[n, 3] x) => (float[n, 3] next, float[n, 3] y) { next = Add(state, x) y = Neg(x) }"
)
ALIAS = {"next": "state"}
TWO_PROFILES = [{"x": [(1, 3), (2, 3), (4, 3)]}, {"x": [(3, 3), (8, 3), (8, 3)]}]


def rows(count, start=0):
    return np.arange(start, start + 3 * count, dtype=np.float32).reshape(count, 3)


def values(tensor):
    return eio.to(tensor, "cpu").numpy()


def assert_equal(tensor, expected):
    np.testing.assert_array_equal(values(tensor), expected, strict=True)


def save(model, path):
    path.write_bytes(as_model(model).SerializeToString())
    return path
