"""The tiny model in plain NumPy, with no cache and no batch."""

from functools import cache

import numpy as np

from tests.llm.tiny import CONFIG, random_weights

WEIGHTS = random_weights(CONFIG)
HEADS, GROUP, SIZE = 4, 2, 16


def norm(x, name):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * WEIGHTS[f"{name}.weight"]


def linear(x, name):
    return x @ WEIGHTS[f"{name}.weight"].T


def turned(x):
    angles = np.arange(x.shape[1])[:, None] / 10000 ** (np.arange(SIZE // 2) / (SIZE // 2))
    pairs = (x[..., : SIZE // 2] + 1j * x[..., SIZE // 2 :]) * np.exp(1j * angles)
    return np.concatenate([pairs.real, pairs.imag], -1)


def logits_after(tokens):
    x, n = WEIGHTS["model.embed_tokens.weight"][list(tokens)].astype(np.float64), len(tokens)
    for layer in range(CONFIG["num_hidden_layers"]):
        at = f"model.layers.{layer}."
        h = norm(x, at + "input_layernorm")
        q, k, v = (linear(h, f"{at}self_attn.{c}_proj").reshape(n, -1, SIZE).swapaxes(0, 1) for c in "qkv")
        scores = np.tril(np.exp(turned(q) @ turned(k).repeat(GROUP, 0).swapaxes(1, 2) / SIZE**0.5))
        mixed = scores / scores.sum(-1, keepdims=True) @ v.repeat(GROUP, 0)
        x = x + linear(mixed.swapaxes(0, 1).reshape(n, -1), at + "self_attn.o_proj")
        gate, up = (linear(norm(x, at + "post_attention_layernorm"), f"{at}mlp.{c}_proj") for c in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, at + "mlp.down_proj")
    return linear(norm(x[-1], "model.norm"), "lm_head")


@cache
def _greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return tuple(tokens[len(prompt) :])


def greedy(prompt, count):
    return _greedy(tuple(prompt), count)


def prompt_of(length, seed=0):
    return np.random.default_rng([length, seed]).integers(3, CONFIG["vocab_size"], length).tolist()
