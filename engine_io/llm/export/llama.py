"""The Llama family of decoders as ONNX graphs, in one form for each runtime."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine_io.errors import FormatError, listed, quoted
from engine_io.llm.export.graph import MICROSOFT, Graph

FAMILY = ("llama", "mistral", "qwen2")
KINDS = ("key", "value")

Weights = Mapping[str, Callable[[], NDArray[Any]]]


def check_family(config: Mapping[str, Any]) -> None:
    """Refuse a model whose graph differs from the one that is written here."""
    found = {
        "model_type": (config.get("model_type"), FAMILY),
        "hidden_act": (config.get("hidden_act", "silu"), ("silu",)),
        "rope_type": (rope_settings(config)["rope_type"], ("default", "linear", "llama3")),
        "quantization_config": (config.get("quantization_config"), (None,)),
    }
    for key, (value, known) in found.items():
        if value not in known:
            raise FormatError(
                f"cannot export a model whose {key} is {quoted(value)}, only: {listed(map(str, known))}; "
                "export it with optimum or the onnxruntime-genai builder, whose folders load as they are"
            )


def rope_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_theta": config.get("rope_theta", 10000.0), "rope_type": given.get("type", "default"), **given}


def rope_angles(config: Mapping[str, Any], head_size: int, context: int) -> NDArray[np.float32]:
    """The angle by which each position turns each pair of channels."""
    rope = rope_settings(config)
    speeds = float(rope["rope_theta"]) ** (-np.arange(0, head_size, 2) / head_size)
    if rope["rope_type"] == "linear":
        speeds /= rope["factor"]
    if rope["rope_type"] == "llama3":  # slow pairs are slowed further, fast ones kept, and those between blended
        turns = speeds * rope["original_max_position_embeddings"] / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        speeds *= kept + (1 - kept) / rope["factor"]
    return np.outer(np.arange(context, dtype=np.float32), speeds.astype(np.float32))


class Llama(ABC):
    """Writes the layers into a graph. A form supplies the attention, and so the kind of cache."""

    def __init__(self, graph: Graph, config: Mapping[str, Any], weights: Weights, context: int) -> None:
        self.graph, self.config, self.weights, self.context = graph, config, weights, context
        self.heads: int = config["num_attention_heads"]
        self.kv_heads: int = config.get("num_key_value_heads") or self.heads
        self.head_size: int = config.get("head_dim") or config["hidden_size"] // self.heads
        self.ids = graph.input("input_ids", np.int64, ["batch_size", "sequence_length"])
        angles = rope_angles(config, self.head_size, context)
        self.turns = graph.weight(np.cos(angles)), graph.weight(np.sin(angles))

    @abstractmethod
    def attend(self, layer: int, qkv: str) -> str:
        """Attention over the layer's cache and `qkv`, whose channels are the query, the key and the value."""

    def write(self) -> None:
        g, layers = self.graph, self.config["num_hidden_layers"]
        embedding = self.matrix(self.weights["model.embed_tokens.weight"]())
        x = self.embed(embedding)
        for layer in range(layers):
            at = f"model.layers.{layer}."
            qkv = self.linear(self.norm(x, at + "input_layernorm"), *(f"{at}self_attn.{c}_proj" for c in "qkv"))
            x = g.op("Add", x, self.linear(self.attend(layer, qkv), at + "self_attn.o_proj"))
            if layer == layers - 1:  # the cache is complete, and only the last position's logits are wanted
                x = g.op("Gather", x, g.constant([-1]), axis=-2)
            wide = self.linear(self.norm(x, at + "post_attention_layernorm"), at + "mlp.gate_proj", at + "mlp.up_proj")
            gate, up = g.node("Split", wide, outputs=[None, None], axis=-1, num_outputs=2)
            gated = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up)
            x = g.op("Add", x, self.linear(gated, at + "mlp.down_proj"))
        head = embedding if self.config.get("tie_word_embeddings") else self.matrix(self.weights["lm_head.weight"]())
        shape = 1, self.config["vocab_size"]
        logits = g.output("logits", g.dtype, ["batch_size", *shape])
        g.op("Reshape", self.project(self.norm(x, "model.norm"), head), g.constant([-1, *shape]), output=logits)

    def norm(self, x: str, name: str) -> str:
        scale = self.graph.weight(self.weights[f"{name}.weight"]())
        return self.graph.op("RMSNormalization", x, scale, epsilon=self.config.get("rms_norm_eps", 1e-6))

    def linear(self, x: str, *names: str) -> str:
        """Several layers that share an input, as one."""

        def joined(part: str) -> NDArray[Any]:
            return np.concatenate([self.weights[f"{name}.{part}"]() for name in names])

        g, y = self.graph, self.project(x, self.matrix(joined("weight")))
        return g.op("Add", y, g.weight(joined("bias"))) if f"{names[0]}.bias" in self.weights else y

    def matrix(self, array: NDArray[Any]) -> str:
        """Store an array of shape (outputs, inputs) for `project` and `embed`."""
        return self.graph.weight(array)

    def project(self, x: str, matrix: str) -> str:
        return self.graph.op("MatMul", x, self.graph.op("Transpose", matrix))

    def embed(self, matrix: str) -> str:
        return self.graph.op("Gather", matrix, self.ids)

    def turned_heads(self, qkv: str, positions: str) -> tuple[str, str, str]:
        """Query, key and value as (batch, heads, sequence, channels), the first two turned by their positions."""
        g = self.graph
        heads = g.op("Transpose", g.op("Reshape", qkv, g.constant([0, 0, -1, self.head_size])), perm=[0, 2, 1, 3])
        counts = g.constant([self.heads, self.kv_heads, self.kv_heads])
        q, k, v = g.node("Split", heads, counts, outputs=[None] * 3, axis=1)
        q, k = (g.op("RotaryEmbedding", x, *self.turns, positions) for x in (q, k))
        return q, k, v

    def merged_heads(self, heads: str) -> str:
        g = self.graph
        return g.op("Reshape", g.op("Transpose", heads, perm=[0, 2, 1, 3]), g.constant([0, 0, -1]))

    def cache(self, layer: int, past: int | str, present: int | str) -> tuple[list[str], list[str]]:
        """Declare a layer's key and value, as inputs of length `past` and outputs of length `present`."""
        g, rows = self.graph, ("batch_size", self.kv_heads)
        return (
            [g.input(f"past_key_values.{layer}.{kind}", g.dtype, (*rows, past, self.head_size)) for kind in KINDS],
            [g.output(f"present.{layer}.{kind}", g.dtype, (*rows, present, self.head_size)) for kind in KINDS],
        )


class OnnxRuntimeForm(Llama):
    """GroupQueryAttention over a shared buffer: its cost follows the filled length, not the capacity.

    Linear layers are 1x1 convolutions over an image of (1, batch, sequence, channels). For a batch of a few tokens,
    the CPU provider's blocked convolution streams its weights faster than its MatMul does.
    """

    def write(self) -> None:
        g = self.graph
        mask = g.input("attention_mask", np.int64, ["batch_size", "total_sequence_length"])
        last = g.op("Sub", g.op("ReduceSum", mask, g.constant([1]), keepdims=0), g.constant(1))
        total = g.op("Gather", g.op("Shape", mask), g.constant(1))
        self.lengths = g.cast(last, np.int32), g.cast(total, np.int32)
        super().write()

    def attend(self, layer: int, qkv: str) -> str:
        g, first = self.graph, self.graph.constant([0])
        past, present = self.cache(layer, "past_sequence_length", "total_sequence_length")
        inputs = g.op("Squeeze", qkv, first), "", "", *past, *self.lengths, *self.turns
        settings = {"num_heads": self.heads, "kv_num_heads": self.kv_heads, "do_rotary": 1}
        mixed, *_ = g.node("GroupQueryAttention", *inputs, outputs=[None, *present], domain=MICROSOFT, **settings)
        return g.op("Unsqueeze", mixed, first)

    def matrix(self, array: NDArray[Any]) -> str:
        return self.graph.weight(array[..., None, None])

    def project(self, x: str, matrix: str) -> str:
        g = self.graph
        return g.op("Transpose", g.op("Conv", g.op("Transpose", x, perm=[0, 3, 1, 2]), matrix), perm=[0, 2, 3, 1])

    def embed(self, matrix: str) -> str:
        g = self.graph
        return g.op(
            "Reshape", g.op("Gather", matrix, g.op("Unsqueeze", self.ids, g.constant([0]))), g.constant([0] * 4)
        )


class TensorRTForm(Llama):
    """Standard operators over a cache of fixed capacity, which TensorScatter updates in place."""

    def write(self) -> None:
        g = self.graph
        self.positions = g.input("position_ids", np.int64, ["batch_size", "sequence_length"])
        self.starts = g.op("Gather", self.positions, g.constant(0), axis=1)
        queries = g.op("Unsqueeze", self.positions, g.constant([1, 3]))
        self.visible = g.op("LessOrEqual", g.constant(np.arange(self.context).reshape(1, 1, 1, -1)), queries)
        super().write()

    def attend(self, layer: int, qkv: str) -> str:
        g = self.graph
        q, k, v = self.turned_heads(qkv, self.positions)
        past, present = self.cache(layer, self.context, self.context)
        for old, new, updated in zip(past, (k, v), present, strict=True):
            g.op("TensorScatter", old, new, self.starts, output=updated, axis=2)
        return self.merged_heads(g.op("Attention", q, *present, self.visible))


FORMS: dict[str, type[Llama]] = {"onnxruntime": OnnxRuntimeForm, "tensorrt": TensorRTForm}
