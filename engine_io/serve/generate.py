"""The Open Inference Protocol's generate extension: text in and text out."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from engine_io.errors import quoted
from engine_io.llm import LLM, Chunk, Logprob, ParameterError
from engine_io.llm.parameters import switch, text
from engine_io.serve.choices import refuse_cancelled
from engine_io.serve.exchange import Events, Reply, Request, Route, json_reply
from engine_io.serve.inference import model_routes
from engine_io.serve.prompts import read_sampling

_REASONS = {"length": "length", "eos": "eos_token", "stop": "stop_sequence"}


def generate_routes(name: str, llm: LLM) -> dict[str, Route]:
    def document(head: dict[str, Any], chunk: Chunk, streaming: bool) -> dict[str, Any]:
        refuse_cancelled(chunk)
        details: dict[str, Any] = {"finish_reason": _REASONS[chunk.finish]} if chunk.finish else {}
        if tokens := [token(each) for each in chunk.logprobs]:
            details |= {"token": tokens[0]} if streaming else {"logprobs": tokens}
        return head | {"text_output": chunk.text} | ({"details": details} if details else {})

    def token(chosen: Logprob) -> dict[str, Any]:
        id, tokenizer = chosen.token, llm.tokenizer
        return {"id": id, "text": tokenizer.piece(id), "logprob": chosen.logprob, "special": id in tokenizer.special}

    async def generate(request: Request, streaming: bool) -> Reply | Events:
        body = await request.json()
        prompt, parameters = text("text_input", body.get("text_input")), body.get("parameters", {})
        if not isinstance(parameters, dict):
            raise ParameterError("parameters", f"expected an object, got {quoted(parameters)}")
        head = {"model_name": name, "model_version": "1"} | ({"id": text("id", body["id"])} if "id" in body else {})
        # Triton's clients put parameters at the top level too, and TensorRT-LLM's send "" for no words.
        given = {key: value for key, value in (body | parameters).items() if value not in (None, "")}
        logprobs = 0 if switch("details", given.get("details", False)) else None
        sampling = read_sampling({"max_tokens": 20, "stop": given.get("stop_words", ())} | given, logprobs, n=(1,))
        generation = await asyncio.to_thread(llm.submit, prompt, sampling)
        request.on_end(generation.cancel)
        if streaming:
            return Events(document(head, chunk, True) async for chunk in generation)
        return json_reply(document(head, await generation, False))

    tails = {"/generate": False, "/generate_stream": True}
    routes = {tail: Route("generate", "POST", partial(generate, streaming=each)) for tail, each in tails.items()}
    return model_routes(name, routes)
