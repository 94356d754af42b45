"""Rank sentences by how near they are in meaning to the first, with a real embedding model.

pip install ".[llm]"
python samples/similarity.py ["QUESTION" "SENTENCE"...]
"""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import engine_io as eio

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "How do I make my model run faster?",
    "The soup needs a little more salt.",
    "Batching and lower precision speed up neural network inference.",
    "She ran the marathon faster than last year.",
    "A GPU can cut the time that a model takes to answer.",
    "It rained all weekend in the mountains.",
]


def tokenize(sentences: list[str]) -> eio.TensorMap:
    """The model's inputs, padded to the longest sentence."""
    settings = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())
    settings["padding"]["strategy"] = "BatchLongest"
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    if hasattr(tokenizer, "compile"):  # from version 1 on
        tokenizer = tokenizer.compile()
    encodings = tokenizer.encode_batch(sentences)
    return eio.TensorMap(
        {
            "input_ids": np.array([each.ids for each in encodings]),
            "attention_mask": np.array([each.attention_mask for each in encodings]),
            "token_type_ids": np.array([each.type_ids for each in encodings]),
        }
    )


def embed(feed: eio.TensorMap, outputs: eio.TensorMap) -> np.ndarray:
    """One unit vector a sentence, in the direction of the mean of its tokens."""
    sums = (outputs["last_hidden_state"].numpy() * feed["attention_mask"].numpy()[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main(sentences: list[str]) -> None:
    feed = tokenize(sentences)
    with eio.load_engine(hf_hub_download(REPOSITORY, "onnx/model.onnx")) as engine:
        outputs = engine.run(feed)
    eio.show(feed, "Inputs")
    print()
    eio.show(outputs, f"Outputs, from {engine.backend}")

    embeddings = embed(feed, outputs)
    print(f"\nNearest to: {sentences[0]}")
    for score, sentence in sorted(zip(embeddings[1:] @ embeddings[0], sentences[1:], strict=True), reverse=True):
        print(f"{score:7.3f}  {sentence}")


if __name__ == "__main__":
    main(sys.argv[1:] or SENTENCES)
