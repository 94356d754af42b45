"""Sentence embeddings from MiniLM: an engine, and a little NumPy of our own after it."""

from pathlib import Path

import numpy as np

import engine_io as eio
from engine_io.integrations.triton import respond


class TritonPythonModel:
    def initialize(self, args):
        self.engine = eio.load_engine(Path(__file__).parent / "onnx/model.onnx")

    def execute(self, requests):
        return respond(requests, self.embed)

    def embed(self, feed):
        states = self.engine.run(feed)["last_hidden_state"].numpy()
        sums = states.sum(axis=1, where=feed["attention_mask"].numpy()[..., None] > 0)
        return {"embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}
