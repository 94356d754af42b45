"""The Open Inference Protocol's generate extension: text in and text out."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from engine_io.errors import EngineError, quoted
from engine_io.llm import LLM, Chunk, ParameterError
from engine_io.serve.exchange import Events, Reply, Request, Route, json_reply
from engine_io.serve.inference import model_routes
from engine_io.serve.prompts import read_sampling

_REASONS = {"length": "length", "eos": "eos_token", "stop": "stop_sequence"}


def generate_routes(name: str, llm: LLM) -> dict[str, Route]:
    def document(chunk: Chunk) -> dict[str, Any]:
        if chunk.finish == "cancelled":
            raise EngineError("the generation was cancelled")
        details = {"details": {"finish_reason": _REASONS[chunk.finish]}} if chunk.finish else {}
        return {"model_name": name, "model_version": "1", "text_output": chunk.text} | details

    async def generate(request: Request, streaming: bool) -> Reply | Events:
        body = await request.json()
        text, parameters = body.get("text_input"), body.get("parameters", {})
        if not isinstance(text, str):
            raise ParameterError("text_input", f"expected a string, got {quoted(text)}")
        if not isinstance(parameters, dict):
            raise ParameterError("parameters", f"expected an object, got {quoted(parameters)}")
        # Triton's clients put parameters at the top level too, and TensorRT-LLM's send "" for no words.
        given = {key: value for key, value in (body | parameters).items() if value not in (None, "")}
        sampling = read_sampling({"max_tokens": 20, "stop": given.get("stop_words", ())} | given, n=(1,))
        generation = await asyncio.to_thread(llm.submit, text, sampling)
        request.on_end(generation.cancel)
        if streaming:
            return Events(document(chunk) async for chunk in generation)
        return json_reply(document(await generation))

    tails = {"/generate": False, "/generate_stream": True}
    routes = {tail: Route("generate", "POST", partial(generate, streaming=each)) for tail, each in tails.items()}
    return model_routes(name, routes)
