"""One request's progress: what it has said, and whether it is done."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from typing import TYPE_CHECKING

from engine_io.llm.generation import Chunk, Finish, Generation
from engine_io.llm.parameters import Sampling
from engine_io.llm.sampler import Logits, Sampler, logprob_of

if TYPE_CHECKING:
    from engine_io.llm.tokenizer import Tokenizer


class TextStream:
    """Bytes in, text out. It holds back a split character, and whatever may yet turn out to be a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops, self._held = stops, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, data: bytes, last: bool, may_stop: bool = True) -> str:
        text = self._held + self._decoder.decode(data, last)
        cut = len(text)
        if found := [text.index(stop) for stop in self._stops if may_stop and stop in text]:
            self.stopped, cut = True, min(found)
        elif self._stops and not last:
            cut = next((at for at in range(cut) if any(s.startswith(text[at:], 0, -1) for s in self._stops)), cut)
        self._held = text[cut:]
        return text[:cut]


class Request:
    """Owned by the scheduler's thread. `tokens` is the prompt and then the answer, and ends at length `limit`."""

    def __init__(self, generation: Generation, sampling: Sampling, limit: int, tokenizer: Tokenizer, eos: set[int]):
        self.generation, self.tokens = generation, list(generation.prompt)
        self.salt = sampling.cache_salt
        self._sampling, self._limit, self._tokenizer = sampling, limit, tokenizer
        self._endings: dict[int, Finish] = dict.fromkeys(sampling.stop_tokens, "stop")
        self._endings.update(dict.fromkeys(() if sampling.ignore_eos else eos, "eos"))
        self._sampler = Sampler(sampling, len(self.tokens), self._endings)
        self._text = TextStream(sampling.stop)

    def advance(self, logits: Logits) -> Chunk:
        """Choose the next token."""
        token = self._sampler.choose(logits, self.tokens)
        self.tokens.append(token)
        finish = self._endings.get(token)
        silent = finish or token in self._tokenizer.special
        may_stop = len(self.tokens) - len(self.generation.prompt) > self._sampling.min_tokens
        if may_stop and not finish and any(map(self._answer_ends_with, self._sampling.stop_sequences)):
            finish = "stop"
        if not finish and len(self.tokens) == self._limit:
            finish = "length"
        text = self._text.push(b"" if silent else self._tokenizer.piece_bytes(token), bool(finish), may_stop)
        top = self._sampling.logprobs
        logprobs = () if top is None else (logprob_of(token, logits, top),)
        return Chunk((token,), text, logprobs, "stop" if self._text.stopped else finish)

    def _answer_ends_with(self, ending: Sequence[int]) -> bool:
        start = len(self.tokens) - len(ending)
        return start >= len(self.generation.prompt) and self.tokens[start:] == list(ending)
