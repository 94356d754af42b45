"""From one row of logits to one token."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from engine_io.errors import EngineError
from engine_io.llm.generation import Logprob
from engine_io.llm.parameters import Sampling

Logits = NDArray[np.float32]

COLDEST = 1e-5  # a lower temperature is greedy
BLOCK = 256


class Sampler:
    """One request's choices. It has a random generator of its own, so other requests cannot change them."""

    def __init__(self, sampling: Sampling, prompt_length: int, endings: Collection[int]) -> None:
        self._sampling, self._prompt_length, self._endings = sampling, prompt_length, list(endings)
        self._biased = np.array(list(sampling.logit_bias), np.intp)
        self._biases = np.array(list(sampling.logit_bias.values()), np.float32)
        penalties = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        self._adjusts = bool(penalties or sampling.logit_bias or sampling.min_tokens or sampling.banned_sequences)

    @cached_property
    def _random(self) -> np.random.Generator:
        seed = self._sampling.seed
        return np.random.default_rng(None if seed is None else seed % 2**64)

    def choose(self, logits: Logits, tokens: list[int]) -> int:
        """The token to follow `tokens`, which are the prompt and the answer so far."""
        if self._adjusts:
            logits = self._adjusted(logits.copy(), tokens)
        best = int(logits.argmax())
        if logits[best] == -np.inf:
            raise EngineError("every token is ruled out; ban fewer, or lower min_tokens")
        if self._sampling.temperature < COLDEST:
            return best
        return self._draw(self._trimmed(np.exp((logits - logits[best]) / self._sampling.temperature)))

    def _adjusted(self, logits: Logits, tokens: list[int]) -> Logits:
        s, answer = self._sampling, tokens[self._prompt_length :]
        if s.repetition_penalty != 1:
            seen = np.array(tokens)
            logits[seen] *= np.where(logits[seen] > 0, 1 / s.repetition_penalty, s.repetition_penalty)
        if answer and (s.presence_penalty or s.frequency_penalty):
            said, counts = np.unique(answer, return_counts=True)
            logits[said] -= s.presence_penalty + s.frequency_penalty * counts
        logits[self._biased] += self._biases
        if len(answer) < s.min_tokens:
            logits[self._endings] = -np.inf
        for *start, last in s.banned_sequences:
            if not start or tokens[-len(start) :] == start:
                logits[last] = -np.inf
        return logits

    def _trimmed(self, weights: Logits) -> Logits:
        """Zero what top-k, top-p and min-p leave out. The largest weight is 1."""
        s, least = self._sampling, self._sampling.min_p
        if s.top_k or s.top_p < 1:
            ranked = np.sort(weights)[::-1][: s.top_k or None]
            sums = ranked.cumsum(dtype=np.float64)
            least = max(least, ranked[sums.searchsorted(s.top_p * sums[-1]) if s.top_p < 1 else -1])
        if least:
            weights *= weights >= least
        return weights

    def _draw(self, weights: Logits) -> int:
        # A race of exponentials, first between blocks of tokens and then within the winner. Unlike a search of the
        # cumulative sum, it gives the same token when batching changes the logits' last bits.
        def winner(rates: Logits) -> int:
            return int((rates / self._random.standard_exponential(len(rates))).argmax())

        start = BLOCK * winner(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)))
        return start + winner(weights[start : start + BLOCK])


def logprob_of(token: int, logits: Logits, top: int) -> Logprob:
    """The model's own log-probabilities, before penalties, temperature and trimming."""
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    likeliest = np.argpartition(-shifted, min(top, len(shifted)) - 1)[:top].tolist() if top else []
    ranked = sorted(((each, float(shifted[each])) for each in likeliest), key=lambda pair: -pair[1])
    return Logprob(token, float(shifted[token]), tuple(ranked))
