"""Find how far MiniLM's 8-bit export departs from the original, layer by layer, and whether that matters.

pip install ".[llm]"
python samples/compare_quantised.py
"""

import re

import onnx
from huggingface_hub import hf_hub_download
from similarity import REPOSITORY, SENTENCES, embed, tokenize

import engine_io as eio

LAYER_END = re.compile(r"/(embeddings|encoder/layer\.\d+/output)/LayerNorm/Add_1_output_0")


def run_with_layers(file: str, feed: eio.TensorMap) -> eio.TensorMap:
    """The model's outputs, after the values that each of its layers ends with."""
    model = onnx.load(hf_hub_download(REPOSITORY, file))
    layers = {match[0]: match[1] for node in model.graph.node if (match := LAYER_END.fullmatch(node.output[0]))}
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in layers)
    with eio.load_engine(model.SerializeToString()) as engine:
        outputs = engine.run(feed)
    return eio.TensorMap({layers.get(name, name): outputs[name] for name in dict.fromkeys([*layers, *outputs])})


feed = tokenize(SENTENCES)
quantised, original = (run_with_layers(file, feed) for file in ("onnx/model_quantized.onnx", "onnx/model.onnx"))

# Padding is masked out, so its values mean nothing. They are compared once, to show how much they would mislead.
real = feed["attention_mask"].numpy() == 1
tokens = [
    {name: values[real] for name, values in outputs.numpy().items()} | {"with padding": outputs["last_hidden_state"]}
    for outputs in (quantised, original)
]
eio.show(eio.compare(*tokens, atol=0.1), "Each token's values: a is quantised, b is the original", fold=False)

# What a search would use: one vector a sentence, and the order that those give.
embeddings = [embed(feed, outputs) for outputs in (quantised, original)]
results = [{"embeddings": each, "ranking": (-each[1:] @ each[0]).argsort()} for each in embeddings]
print()
eio.show(eio.compare(*results, atol=0.05), "Each sentence's embedding, and their ranking against the first")
