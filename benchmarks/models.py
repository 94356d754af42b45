"""The models that the engine benchmarks run."""

import numpy as np
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper


def _serialised(nodes, inputs, outputs, weights=()):
    inputs, outputs = (
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in io] for io in (inputs, outputs)
    )
    graph = helper.make_graph(nodes, "benchmark", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10).SerializeToString()


def relus(count):
    """`count` inputs x0, x1, ... of shape (batch, 16), each through its own Relu."""
    nodes = [helper.make_node("Relu", [f"x{i}"], [f"y{i}"]) for i in range(count)]
    return _serialised(nodes, *([(f"{side}{i}", ["batch", 16]) for i in range(count)] for side in "xy"))


def features(count):
    """A tabular model: `count` inputs of shape (batch, 1 to 7), joined and scored by one matrix."""
    inputs = [(f"x{i}", ["batch", 1 + i % 7]) for i in range(count)]
    weights = np.ones((sum(shape[1] for _, shape in inputs), 4), np.float32)
    nodes = [helper.make_node("Concat", [name for name, _ in inputs], ["all"], axis=1)]
    nodes.append(helper.make_node("MatMul", ["all", "w"], ["score"]))
    return _serialised(nodes, inputs, [("score", ["batch", 4])], [numpy_helper.from_array(weights, "w")])


def classifier():
    """A convolutional image classifier for (batch, 3, 224, 224), with seeded random weights."""
    random, nodes, weights, value = np.random.default_rng(0), [], [], "image"
    for at, (inner, outer) in enumerate([(3, 32), (32, 64), (64, 128), (128, 256), (256, 512)]):
        weights.append(numpy_helper.from_array(random.normal(0, 0.05, (outer, inner, 3, 3)).astype("f"), f"w{at}"))
        nodes.append(helper.make_node("Conv", [value, f"w{at}"], [f"c{at}"], strides=[2, 2], pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"c{at}"], [value := f"r{at}"]))
    weights.append(numpy_helper.from_array(random.normal(0, 0.05, (512, 1000)).astype("f"), "head"))
    nodes += [helper.make_node("GlobalAveragePool", [value], ["pool"]), helper.make_node("Flatten", ["pool"], ["flat"])]
    nodes.append(helper.make_node("MatMul", ["flat", "head"], ["logits"]))
    return _serialised(nodes, [("image", ["batch", 3, 224, 224])], [("logits", ["batch", 1000])], weights)


def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def speech():
    return hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
