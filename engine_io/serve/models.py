"""What the Open Inference Protocol serves: an engine, or a language model under TensorRT-LLM's tensor names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from time import perf_counter_ns
from typing import TYPE_CHECKING, Protocol

import numpy as np

from engine_io.errors import TensorNameError
from engine_io.integrations.rows import Feed, rows_of
from engine_io.llm import LLM, tensors
from engine_io.serve.batching import Batcher, Outputs
from engine_io.serve.codec import Message
from engine_io.serve.exchange import Refusal, Request, gone
from engine_io.serve.options import Options
from engine_io.serve.prompts import fitting
from engine_io.serve.relay import Relay
from engine_io.tensor.map import TensorMap
from engine_io.types.spec import TensorSpec

if TYPE_CHECKING:
    from engine_io.runtime.engine import Engine

PLATFORMS = {"onnxruntime": "onnx_onnxv1", "tensorrt": "tensorrt_plan"}


@dataclass
class Work:
    """What a model has done since the server started. Each request in a batch counts that batch's whole time."""

    executions: int = 0
    rows: int = 0
    nanoseconds: int = 0

    def add(self, start: int, rows: int, requests: int) -> None:
        elapsed = perf_counter_ns() - start
        self.executions += 1
        self.rows += rows
        self.nanoseconds += elapsed * requests


class Model(Protocol):
    platform: str
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    max_batch: int
    """The most rows in a run, if the first axis counts rows; otherwise 0."""
    work: Work

    @property
    def ready(self) -> bool: ...

    async def infer(self, message: Message, request: Request) -> TensorMap: ...

    def figures(self) -> dict[str, float]:
        """Its state and its totals, for the metrics."""


class EngineModel:
    ready = True

    def __init__(self, engine: Engine, relay: Relay, options: Options) -> None:
        self.platform = PLATFORMS[engine.backend]
        self.inputs: Mapping[str, TensorSpec] = engine.inputs
        self.outputs: Mapping[str, TensorSpec] = engine.outputs
        self.max_batch, self.work, self._accepted = options.max_batch, Work(), 0
        self._relay, self._engine, self._cast = relay, engine, options.cast
        self._capacity = options.queue + options.workers * max(options.max_batch, 1)
        self._batcher = Batcher(self._run, relay, options.max_batch, options.batch_delay) if self.max_batch else None

    async def infer(self, message: Message, request: Request) -> TensorMap:
        if self._accepted >= self._capacity:
            raise Refusal(429, "the queue is full; try again, or serve with a larger --queue")
        feed, outputs = message.tensors.numpy(), tuple(message.outputs) if message.outputs else None
        self._accepted += 1
        try:
            if self._batcher:
                return await self._batcher.run(feed, outputs)
            if self._relay.slow:
                request.watch()
            return await self._relay.call(partial(self._run_unless_abandoned, request, feed, outputs))
        finally:
            self._accepted -= 1

    def figures(self) -> dict[str, float]:
        return {"accepted": self._accepted, "executions": self.work.executions, "rows": self.work.rows}

    def _run_unless_abandoned(self, request: Request, feed: Feed, outputs: Outputs) -> TensorMap:
        if request.abandoned:
            raise gone()
        return self._run(feed, outputs, 1)

    def _run(self, feed: Feed, outputs: Outputs, requests: int) -> TensorMap:
        start = perf_counter_ns()
        result = self._engine.run(feed, outputs, cast=self._cast)
        self.work.add(start, rows_of(feed) if self.max_batch else 1, requests)
        return result


class LanguageModel:
    def __init__(self, llm: LLM) -> None:
        self.platform = PLATFORMS[llm.engine.backend]
        self.inputs: Mapping[str, TensorSpec] = tensors.INPUTS
        self.outputs: Mapping[str, TensorSpec] = tensors.OUTPUTS
        self.max_batch, self.work, self._llm = llm.slots, Work(), llm

    @property
    def ready(self) -> bool:
        return self._llm.healthy

    async def infer(self, message: Message, request: Request) -> TensorMap:
        for name in message.outputs or ():
            if name not in self.outputs:
                raise TensorNameError.unknown("output", name, self.outputs)
            if name.endswith("log_probs"):
                message.tensors["return_log_probs"] = np.True_
        start = perf_counter_ns()
        ids = message.tensors.get("input_ids")
        with fitting(self._llm, "input_ids", 0 if ids is None or ids.ndim < 2 else len(ids)):
            job = tensors.submit(self._llm, message.tensors)
        request.on_end(job.cancel)
        result = await job
        self.work.add(start, len(result["output_ids"]), 1)
        return result

    def figures(self) -> dict[str, float]:
        return asdict(self._llm.stats())
