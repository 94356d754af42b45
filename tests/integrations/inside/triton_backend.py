"""The repositories that we write, inside the real Triton, over HTTP and gRPC."""

import sys
from queue import SimpleQueue

import numpy as np
import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http
from tritonclient.utils import InferenceServerException

from tests.integrations.inside.clients import inputs_for
from tests.integrations.namespace import setting, triton_server
from tests.serve.models import TYPES, extremes


@pytest.fixture(scope="module", autouse=True)
def triton():
    with triton_server(setting("home"), setting("server_python"), setting("repository")):
        yield


@pytest.fixture(params=[(http, 8000), (grpc, 8001)], ids=["http", "grpc"])
def infer(request):
    protocol, port = request.param
    with protocol.InferenceServerClient(f"127.0.0.1:{port}") as client:

        def infer(model, feed, outputs=()):
            wanted = [*map(protocol.InferRequestedOutput, outputs)] or None
            return client.infer(model, inputs_for(protocol, feed), outputs=wanted)

        yield infer


@pytest.mark.parametrize("rows", [3, 0])
def test_every_type_crosses_unchanged(infer, rows):
    result = infer("echo", {f"in_{name}": extremes(name)[:rows] for name in TYPES})
    for name in TYPES:
        assert result.as_numpy(f"out_{name}").tolist() == extremes(name)[:rows].tolist()


def test_only_the_outputs_asked_for_come_back(infer):
    result = infer("echo", {f"in_{name}": extremes(name) for name in TYPES}, ["out_INT8"])
    assert result.as_numpy("out_INT8").shape == (3, 1) and result.as_numpy("out_FP32") is None


def test_a_scalar_travels_as_one_element(infer):
    assert infer("count", {"steps": np.int64([5])}).as_numpy("y").tolist() == [5]


def test_an_error_reaches_the_client(infer):
    feed = {f"in_{name}": extremes(name) for name in TYPES}
    with pytest.raises(InferenceServerException, match=r'(400|INVALID_ARGUMENT).*input "in_FP32": expected'):
        infer("echo", feed | {"in_FP32": np.ones((2, 1), np.float32)})


def test_strided_and_read_only_outputs(infer):
    x = np.float32([[1, 2], [3, 4]])
    result = infer("views", {"x": x})
    assert (result.as_numpy("turned").tolist(), result.as_numpy("fixed").tolist()) == (x.T.tolist(), [97, 98])
    if setting("server_python") == sys.executable:  # under NumPy 2, Triton itself crashes on strings
        with pytest.raises(InferenceServerException, match='input "text": expected numbers'):
            infer("views", {"x": x, "text": np.array([b"a"], object)})


@pytest.mark.parametrize("ids", [(0, 1, 2, 3), (0, 99, 2, 3)])
def test_requests_share_a_run_and_a_bad_one_fails_alone(ids):
    with http.InferenceServerClient("127.0.0.1:8000", concurrency=4) as client:
        sent = [client.async_infer("lookup", inputs_for(http, {"ids": np.int64([[id]])})) for id in ids]
        for id, each in zip(ids, sent, strict=True):
            if id > 3:
                with pytest.raises(InferenceServerException, match="out of data bounds"):
                    each.get_result()
            else:
                assert each.get_result().as_numpy("y").tolist() == [[10 + id]]


def generation(length, **more):
    return {"input_ids": np.int32([setting("prompt")]), "request_output_len": np.int32([[length]]), **more}


def test_a_language_model_answers_whole(infer):
    ids = infer("whole", generation(len(setting("answer")))).as_numpy("output_ids")
    assert ids.tolist() == [[setting("prompt") + setting("answer")]]
    with pytest.raises(InferenceServerException, match="exceed the context"):
        infer("whole", generation(10**6))


def stream(client):
    responses = SimpleQueue()
    client.start_stream(lambda result, error: responses.put(error or result))
    return lambda: responses.get(timeout=120)


def test_streams_share_the_batch_and_a_bad_one_fails_alone():
    answer, streaming = setting("answer"), np.array([[True]])
    tokens, errors = {"endless": [], "short": []}, []
    with grpc.InferenceServerClient("127.0.0.1:8001") as client:
        receive = stream(client)
        for id, length in ("endless", setting("context") - 100), ("bad", 10**6), ("short", len(answer)):
            inputs = inputs_for(grpc, generation(length, streaming=streaming))
            client.async_stream_infer("streams", inputs, request_id=id)
        while min(map(len, tokens.values())) < len(answer) or not errors:
            if isinstance(response := receive(), Exception):
                errors.append(str(response))
            else:
                tokens[response.get_response().id].append(response.as_numpy("output_ids").item())
            assert len(tokens["endless"]) < 50_000, "the others are waiting for it"
        client.stop_stream(cancel_requests=True)
    assert tokens["short"] == tokens["endless"][: len(answer)] == answer
    assert len(errors) == 1 and "exceed the context" in errors[0]


def test_a_cancelled_stream_frees_its_slot():
    """The model has two slots, which these would hold for many minutes."""
    endless = inputs_for(grpc, generation(setting("context") - 100, streaming=np.array([[True]])))
    for _ in range(6):
        with grpc.InferenceServerClient("127.0.0.1:8001") as client:
            receive = stream(client)
            client.async_stream_infer("streams", endless)
            assert receive().as_numpy("output_ids").item() == setting("answer")[0]
            client.stop_stream(cancel_requests=True)
