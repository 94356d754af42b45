"""The Triton samples, with the real models."""

import subprocess
import sys

import numpy as np
import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http

from tests.integrations.inside.clients import inputs_for
from tests.integrations.namespace import setting, triton_server

PROMPT, ANSWER = [504, 3575, 282, 4649, 314], [7042, 30, 7042, 314, 260, 3995, 2240, 281, 4649, 284]  # transformers'


@pytest.fixture(scope="module", autouse=True)
def triton():
    with triton_server(setting("home"), setting("server_python"), setting("repository")):
        yield


def sample(name, *arguments):
    return subprocess.check_output([sys.executable, f"samples/triton/{name}.py", *arguments], text=True)


def test_the_embedding_client_ranks_sentences():
    tokenizer = f"{setting('repository')}/minilm/1/tokenizer.json"
    lines = sample("embed", tokenizer, "A cat sleeps.", "Rates rose.", "A kitten naps.").splitlines()
    assert [line[6:] for line in lines] == ["A cat sleeps.", "A kitten naps.", "Rates rose."]


@pytest.mark.parametrize(("protocol", "port"), [(http, 8000), (grpc, 8001)])
def test_embeddings_equal_the_bare_runtimes(protocol, port):
    import onnxruntime

    ids = np.int64([[101, 1037, 4937, 102], [101, 7592, 102, 0]])
    feed = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": ids * 0}
    (states,) = onnxruntime.InferenceSession(f"{setting('repository')}/minilm/1/onnx/model.onnx").run(None, feed)
    means = np.stack([states[0].mean(0), states[1, :3].mean(0)])
    with protocol.InferenceServerClient(f"127.0.0.1:{port}") as client:
        embeddings = client.infer("minilm", inputs_for(protocol, feed)).as_numpy("embedding")
    np.testing.assert_allclose(embeddings, means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-5)


def test_the_streaming_client_prints_the_answer():
    text = sample("stream", f"{setting('repository')}/smol/1/files/tokenizer.json", "The capital of France is")
    assert text.startswith(" Paris. Paris is the largest city in France and")


def test_the_whole_answer_comes_over_http():
    feed = {"input_ids": np.int32([PROMPT]), "request_output_len": np.int32([[10]])}
    with http.InferenceServerClient("127.0.0.1:8000") as client:
        assert client.infer("whole", inputs_for(http, feed)).as_numpy("output_ids").tolist() == [[PROMPT + ANSWER]]
