"""A real Ray, with two replicas."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event

import numpy as np
import pytest
import ray
from ray import serve

import engine_io as eio
from engine_io.integrations.ray import deployment
from engine_io.serve import JSON_LENGTH, decode_response, encode_request
from samples import ray_serve
from tests.integrations.namespace import setting
from tests.serve.client import Client, until


@pytest.fixture(scope="module", autouse=True)
def cluster():
    assert setting("model") and os.path.exists(os.path.expanduser("~/ray_bootstrap_config.yaml")), "see test_real.py"
    ray.init(num_cpus=2, include_dashboard=False)
    serve.start(http_options={"host": "127.0.0.1"})
    yield
    serve.shutdown()
    ray.shutdown()


def replicas():
    details = ray.get(serve.context._get_global_client()._controller.get_serve_instance_details.remote())
    running = details["applications"]["default"]["deployments"]["pair"]["replicas"]
    return {replica["pid"] for replica in running if replica["state"] == "RUNNING"}


def test_a_map_is_read_from_the_object_store_without_a_copy():
    stored = ray.put(eio.TensorMap({"x": np.arange(10**6), "h": eio.full((3,), 1.5, "bf16")}))
    first, second = ray.get(stored), ray.get(stored)
    assert first["x"].ptr == second["x"].ptr and first["x"].readonly
    assert first["x"].numpy()[-1] == 10**6 - 1 and first["h"].numpy().tolist() == [1.5] * 3


def test_killing_a_replica_under_load_gives_no_wrong_answer_and_service_goes_on():
    handle = serve.run(deployment(setting("model"), 2, ray_options={"health_check_period_s": 1}), route_prefix=None)
    with pytest.raises(eio.ShapeError, match='input "x"'):
        handle.remote({"x": np.ones((1, 4), np.float32)}).result()
    numbers, answered, stop = itertools.count(), [], Event()

    def load():
        while not stop.is_set():
            x = np.full((1 + (number := next(numbers)) % 3 * 20_000, 3), number, np.float32)
            with suppress(ray.exceptions.RayActorError):  # the requests that the victim held
                result = handle.remote(eio.TensorMap({"x": x}), ["minus"]).result(timeout_s=120)
                np.testing.assert_array_equal(result["minus"].numpy(), -x)
                answered.append(number)

    def wait_for(count):
        until(lambda: len(answered) >= count or any(each.done() for each in loads), 200)

    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(load) for _ in range(4)]
        try:
            wait_for(50)
            victim, _ = replicas()
            os.kill(victim, signal.SIGKILL)
            wait_for(len(answered) + 100)
            until(lambda: len(replicas() - {victim}) == 2, 200)
        finally:
            stop.set()
        [each.result() for each in loads]
    assert len(answered) >= 150


def test_the_sample_speaks_the_protocol():
    serve.run(ray_serve.build({"model": setting("model")}))
    client, x = Client(8000), np.float32([[1, 2, 3]])
    body, length = encode_request({"x": x}, ["twice"])
    answer = client.post("/v2/models/model/infer", body, {JSON_LENGTH: length})
    (twice,) = decode_response(answer.body, answer.headers[JSON_LENGTH.lower()]).tensors.values()
    assert twice.numpy().tolist() == [[2, 4, 6]]
    answer = client.post("/v2/models/model/infer", encode_request({"z": x}, binary=False)[0])
    assert answer.status == 400 and answer.json["error"].startswith('no input named "z"')
