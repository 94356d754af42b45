"""The routes of the OpenAI API."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from engine_io.errors import quoted
from engine_io.llm import LLM, Chunk, Generation, ParameterError
from engine_io.llm.parameters import switch
from engine_io.serve.choices import ChatChoice, Choice, TextChoice
from engine_io.serve.exchange import Events, Refusal, Reply, Request, Route, constant, json_reply
from engine_io.serve.prompts import Body, prompts_of, start_chat, start_completions

Document = dict[str, Any]


class OpenAI:
    def __init__(self, name: str, llm: LLM) -> None:
        self._name, self._llm = name, llm

    def routes(self) -> dict[str, Route]:
        card = {"id": self._name, "object": "model", "created": int(time.time()), "owned_by": "engine-io"}
        card["max_model_len"] = self._llm.context
        return {
            "/v1/models": Route("metadata", "GET", constant({"object": "list", "data": [card]})),
            f"/v1/models/{self._name}": Route("metadata", "GET", constant(card)),
            "/v1/completions": Route("completions", "POST", partial(self._complete, chat=False)),
            "/v1/chat/completions": Route("chat", "POST", partial(self._complete, chat=True)),
        }

    async def _complete(self, request: Request, chat: bool) -> Reply | Events:
        body = await request.json()
        if body.get("model", self._name) != self._name:
            problem = f"there is no model {quoted(body['model'])}; this server has {quoted(self._name)}"
            raise Refusal(404, problem, "model_not_found")
        streaming, (final_usage, running_usage) = switch("stream", body.get("stream", False)), _usage_options(body)
        # On another thread, since a long prompt takes a while to tokenise.
        generations = await asyncio.to_thread(start_chat if chat else start_completions, self._llm, body)
        for generation in generations:
            request.on_end(generation.cancel)
        answer = Answer(generations, self._choices(body, generations, chat), body.get("n", 1))
        head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "text_completion" if not chat else "chat.completion.chunk" if streaming else "chat.completion",
            "created": int(time.time()),
            "model": self._name,
        }
        if streaming:
            return Events(answer.chunks(head, final_usage, running_usage), b"[DONE]")
        return json_reply(head | await answer.whole())

    def _choices(self, body: Body, generations: list[Generation], chat: bool) -> list[Choice]:
        tokenizer = self._llm.tokenizer
        if chat:
            return [ChatChoice(index, tokenizer, body.get("stream", False)) for index in range(len(generations))]
        echoes = [self._echo(prompt) if body.get("echo") else "" for prompt in prompts_of(body)]
        return [TextChoice(index, tokenizer, echoes[index // body.get("n", 1)]) for index in range(len(generations))]

    def _echo(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return b"".join(map(self._llm.tokenizer.piece_bytes, prompt)).decode(errors="replace")


def _usage_options(body: Body) -> tuple[bool, bool]:
    """Whether a stream reports its usage at the end, and in every chunk."""
    options = body.get("stream_options", {})
    if not isinstance(options, dict):
        raise ParameterError("stream_options", f"expected an object, got {quoted(options)}")
    final = switch("stream_options", options.get("include_usage") or False)
    return final, final and options.get("continuous_usage_stats") is True


class Answer:
    """The generations of one request, `count` for each of its prompts."""

    def __init__(self, generations: list[Generation], choices: list[Choice], count: int) -> None:
        self._pairs = [*zip(choices, generations, strict=True)]
        self._firsts = generations[::count]

    async def whole(self) -> Document:
        return {"choices": [choice.spell(await each) for choice, each in self._pairs], "usage": self._usage()}

    async def chunks(self, head: Document, final_usage: bool, running_usage: bool) -> AsyncIterator[Document]:
        """The generations' chunks, in the order in which they come."""
        arrived: asyncio.Queue[tuple[Choice, Chunk] | Exception] = asyncio.Queue()

        async def forward(choice: Choice, generation: Generation) -> None:
            try:
                async for chunk in generation:
                    arrived.put_nowait((choice, chunk))
            except Exception as error:
                arrived.put_nowait(error)

        tasks = [asyncio.create_task(forward(*pair)) for pair in self._pairs]  # each ends with its generation
        unfinished = len(tasks)
        while unfinished:
            if isinstance(news := await arrived.get(), Exception):
                raise news
            choice, chunk = news
            unfinished -= chunk.finish is not None
            for part in choice.spell_part(chunk):
                yield head | {"choices": [part], "usage": self._usage() if running_usage else None}
        if final_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _usage(self) -> Document:
        prompt = sum(len(generation.prompt) for generation in self._firsts)
        completion = sum(choice.tokens for choice, _ in self._pairs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(generation.cached_tokens for generation in self._firsts)},
        }
