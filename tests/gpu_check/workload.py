"""A model with any number of small tensors, for counting calls and for timing."""

import numpy as np


def sums(inputs, outputs):
    """ONNX text for yI = xI + the last input, each FP32 (n, 4)."""
    xs = ", ".join(f"float[n, 4] x{index}" for index in range(inputs))
    ys = ", ".join(f"float[n, 4] y{index}" for index in range(outputs))
    body = " ".join(f"y{index} = Add(x{index}, x{inputs - 1})" for index in range(outputs))
    return f"sums ({xs}) => ({ys}) {{ {body} }}"


def feed_for(inputs, rows=2, seed=0):
    random = np.random.default_rng(seed)
    return {f"x{index}": random.standard_normal((rows, 4), np.float32) for index in range(inputs)}
