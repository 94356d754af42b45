"""The routes of the Open Inference Protocol, and those of Triton's extensions that its clients rely on."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from time import perf_counter_ns
from typing import Any

from engine_io import __version__
from engine_io.integrations.triton.config import model_config
from engine_io.serve.codec import JSON_LENGTH, decode_raw, decode_request, encode_response
from engine_io.serve.exchange import JSON, Refusal, Reply, Request, Route, compress, constant, json_reply
from engine_io.serve.models import Model
from engine_io.types.spec import TensorSpec

_JSON_LENGTH = JSON_LENGTH.lower().encode()
_OCTETS = (b"content-type", b"application/octet-stream")
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "statistics"]


def model_routes(name: str, routes: Mapping[str, Route]) -> dict[str, Route]:
    """`routes`, by what follows a model's name in the path, under their whole paths."""
    roots = f"/v2/models/{name}", f"/v2/models/{name}/versions/1"
    return {root + tail: route for root in roots for tail, route in routes.items()}


class Inference:
    def __init__(self, name: str, model: Model) -> None:
        self._name, self._model = name, model
        self._success, self._fail = {"count": 0, "ns": 0}, {"count": 0, "ns": 0}

    def routes(self) -> dict[str, Route]:
        name, model = self._name, self._model
        config = model_config(name, model.inputs, model.outputs, model.max_batch) | {"platform": model.platform}
        metadata = {"name": name, "versions": ["1"], "platform": model.platform}
        tensors = {"inputs": _described(model.inputs), "outputs": _described(model.outputs)}
        server = {"name": "engine-io", "version": __version__, "extensions": _EXTENSIONS}
        ready, statistics = Route("health", "GET", self.ready, open=True), Route("statistics", "GET", self.statistics)
        own = {
            "": Route("metadata", "GET", constant(metadata | tensors)),
            "/config": Route("metadata", "GET", constant(config)),
            "/ready": ready,
            "/stats": statistics,
            "/infer": Route("infer", "POST", self.infer),
        }
        return {
            "/health": ready,
            "/v2": Route("metadata", "GET", constant(server)),
            "/v2/health/live": Route("health", "GET", constant({"live": True}), open=True),
            "/v2/health/ready": ready,
            "/v2/models/stats": statistics,
            "/v2/repository/index": Route(
                "metadata", "POST", constant([{"name": name, "version": "1", "state": "READY"}])
            ),
        } | model_routes(name, own)

    async def ready(self, request: Request) -> Reply:
        if not self._model.ready:
            raise Refusal(503, "the model has stopped taking requests")
        return json_reply({"name": self._name, "ready": True})

    async def infer(self, request: Request) -> Reply:
        length = request.headers.get(_JSON_LENGTH)
        body = await request.body(int(length) if length and length.isdigit() and len(length) < 20 else 0)
        start, outcome = perf_counter_ns(), self._fail
        try:
            if length == b"0":
                message = decode_raw(body, self._model.inputs, self._model.max_batch > 0)
            else:
                message = decode_request(body, None if length is None else length.decode("latin-1"))
            outputs = await self._model.infer(message, request)
            answer, end = encode_response(self._name, outputs.numpy(), message)
            outcome = self._success
        finally:
            outcome["count"] += 1
            outcome["ns"] += perf_counter_ns() - start
        reply = Reply(answer, JSON if end is None else (_OCTETS, (_JSON_LENGTH, b"%d" % end)))
        if coding := request.accepted_coding():
            return await asyncio.to_thread(compress, reply, coding)
        return reply

    async def statistics(self, request: Request) -> Reply:
        """In Triton's form. Whatever time a request spent outside the model counts as time in the queue."""
        work, success = self._model.work, self._success
        times = {
            "success": success,
            "fail": self._fail,
            "queue": success | {"ns": max(success["ns"] - work.nanoseconds, 0)},
            "compute_infer": success | {"ns": work.nanoseconds},
            **{name: success | {"ns": 0} for name in ("compute_input", "compute_output")},
            **{name: {"count": 0, "ns": 0} for name in ("cache_hit", "cache_miss")},
        }
        counts = {"inference_count": work.rows, "execution_count": work.executions}
        return json_reply({"model_stats": [{"name": self._name, "version": "1", **counts, "inference_stats": times}]})


def _described(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": spec.dtype.protocol, "shape": (-1,) if spec.shape is None else spec.shape}
        for name, spec in specs.items()
    ]
