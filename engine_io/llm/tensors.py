"""Requests and responses as TensorMaps, under the names of TensorRT-LLM's Triton backend."""

from __future__ import annotations

from collections.abc import AsyncIterator, Generator, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

import engine_io as eio
from engine_io.errors import DTypeError, EngineError, ShapeError, TensorNameError, quoted
from engine_io.llm.generation import Chunk, Generation
from engine_io.llm.model import LLM
from engine_io.llm.parameters import CHECKS, ParameterError, Sampling, whole

REQUIRED = ("input_ids", "request_output_len")

SAMPLING = {  # tensor: its type, and the field of Sampling that it sets
    "request_output_len": ("int32", "max_tokens"),
    "min_tokens": ("int32", "min_tokens"),
    "min_length": ("int32", "min_tokens"),
    "temperature": ("fp32", "temperature"),
    "runtime_top_k": ("int32", "top_k"),
    "runtime_top_p": ("fp32", "top_p"),
    "repetition_penalty": ("fp32", "repetition_penalty"),
    "presence_penalty": ("fp32", "presence_penalty"),
    "frequency_penalty": ("fp32", "frequency_penalty"),
    "seed": ("uint64", "seed"),
    "random_seed": ("uint64", "seed"),
}
WORD_LISTS = {"stop_words_list": "stop_sequences", "bad_words_list": "banned_sequences"}
UNSUPPORTED = {  # tensor: its type, and the only value that is honoured
    "beam_width": ("int32", 1),
    "num_return_sequences": ("int32", 1),
    "return_context_logits": ("bool", False),
    "return_generation_logits": ("bool", False),
    "stop": ("bool", False),
}
SCALARS = {
    **{name: dtype for name, (dtype, _) in (*SAMPLING.items(), *UNSUPPORTED.items())},
    **dict.fromkeys(["input_lengths", "end_id", "pad_id"], "int32"),
    **dict.fromkeys(["streaming", "exclude_input_in_output", "return_log_probs"], "bool"),
    "len_penalty": "fp32",  # ranks beams, so with one beam it changes nothing
}


def specs(*rows: tuple[str, str, tuple[int, ...]], optional: bool = False) -> dict[str, eio.TensorSpec]:
    return {
        name: eio.TensorSpec(name, eio.DType.of(dtype), (-1, *shape), optional=optional and name not in REQUIRED)
        for name, dtype, shape in rows
    }


INPUTS = specs(
    ("input_ids", "int32", (-1,)),
    *((name, dtype, (1,)) for name, dtype in SCALARS.items()),
    *((name, "int32", (2, -1)) for name in WORD_LISTS),
    optional=True,
)
OUTPUTS = specs(
    ("output_ids", "int32", (1, -1)),
    ("sequence_length", "int32", (1,)),
    ("cum_log_probs", "fp32", (1,)),
    ("output_log_probs", "fp32", (1, -1)),
)


def submit(llm: LLM, request: Mapping[str, Any]) -> Job:
    """Start each row of `request`, or none. The batch axis may be left out, and one row of a setting serves all."""
    arrays = {name: batched(name, value) for name, value in request.items() if value is not None}
    for name in REQUIRED:
        if name not in arrays:
            raise TensorNameError(f"input {quoted(name)} is missing; a request needs {' and '.join(REQUIRED)}")
    size = len(arrays["input_ids"])
    for name, array in arrays.items():
        if not size or len(array) not in (1, size):
            raise ShapeError(f"input {quoted(name)}: expected {size or 'one or more'} rows, got {len(array)}")
    streaming = bool(np.any(arrays.get("streaming", False)))
    if streaming and size > 1:
        raise ParameterError("streaming", f"expected one row, got {size}; send each as a request of its own")
    with ExitStack() as on_failure:
        rows = []
        for index in range(size):
            rows.append(start_row(llm, {name: array[index % len(array)] for name, array in arrays.items()}))
            on_failure.callback(rows[-1].generation.cancel)
        on_failure.pop_all()
    return Job(rows, streaming, bool(np.any(arrays.get("return_log_probs", False))))


def batched(name: str, value: Any) -> NDArray[Any]:
    if name not in INPUTS:
        raise TensorNameError.unknown("input", name, INPUTS)
    spec, array = INPUTS[name], eio.to(value, "cpu").numpy()
    if array.dtype.kind not in {"b": "b", "f": "fiu"}.get(np.dtype(spec.dtype.numpy).kind, "iu"):
        raise DTypeError(f"input {quoted(name)}: expected {spec.dtype}, got {array.dtype}")
    shape = spec.shape or ()
    full: NDArray[Any] = array
    if array.ndim < len(shape):
        full = array.reshape(-1, 1) if name in SCALARS else array[None]
    if full.ndim != len(shape) or any(want not in (-1, got) for want, got in zip(shape, full.shape, strict=True)):
        raise ShapeError(f"input {quoted(name)}: expected {spec.shape_text()}, got {array.shape}")
    return full


def start_row(llm: LLM, row: Mapping[str, NDArray[Any]]) -> Row:
    given = {name: array.item() for name, array in row.items() if name in SCALARS}
    for name, (_, only) in UNSUPPORTED.items():
        if given.get(name, only) != only:
            raise ParameterError(name, f"only {only} is supported, got {given[name]}")
    values = {name: (field, given[name]) for name, (_, field) in SAMPLING.items() if name in given}
    values |= {name: (field, words(name, row[name])) for name, field in WORD_LISTS.items() if name in row}
    fields: dict[str, Any] = {field: CHECKS[field](name, value) for name, (field, value) in values.items()}
    fields["top_p"] = fields.get("top_p") or 1.0  # 0 means unset
    fields.setdefault("temperature", float(fields.get("top_k", 0) > 1 or fields["top_p"] < 1))
    end = whole("end_id", given.get("end_id", -1), -1, llm.vocab_size - 1)
    pad = whole("pad_id", given.get("pad_id", max(end, 0)), -1)
    ids = row["input_ids"]
    ids = ids[: whole("input_lengths", given.get("input_lengths", len(ids)), 0, len(ids))]
    logprobs = 0 if given.get("return_log_probs") else None
    sampling = Sampling(**fields, stop_tokens=[end] if end >= 0 else [], ignore_eos=True, logprobs=logprobs)
    return Row(llm.submit(ids.tolist(), sampling), not given.get("exclude_input_in_output"), end, pad)


def words(name: str, table: NDArray[Any]) -> list[list[int]]:
    """Row 0 holds the words' tokens end to end, and row 1 the offset at which each ends, padded with -1."""
    tokens, offsets = table.tolist()
    spans = [*pairwise([0, *(offset for offset in offsets if offset != -1)])]
    if not all(start <= end <= len(tokens) for start, end in spans):
        raise ParameterError(name, f"expected rising offsets of at most {len(tokens)} in row 1, got {quoted(offsets)}")
    return [tokens[start:end] for start, end in spans if start < end]


@dataclass(frozen=True)
class Row:
    generation: Generation
    echoes: bool
    end: int
    pad: int


class Job:
    """Take `result()` or `await` it for the whole response. Iterating, with `for` or `async for`, gives a response
    for each token if the request is `streaming`, and otherwise the whole one."""

    def __init__(self, rows: list[Row], streaming: bool, logprobs: bool) -> None:
        self.streaming = streaming
        self._rows, self._logprobs = rows, logprobs

    def cancel(self) -> None:
        for row in self._rows:
            row.generation.cancel()

    def result(self) -> eio.TensorMap:
        return self._response([row.generation.result() for row in self._rows], whole=True)

    def __await__(self) -> Generator[Any, None, eio.TensorMap]:
        for row in self._rows:
            yield from row.generation.__await__()
        return self.result()

    def __iter__(self) -> Iterator[eio.TensorMap]:
        if self.streaming:
            yield from (self._response([chunk]) for chunk in self._rows[0].generation)
        else:
            yield self.result()

    async def __aiter__(self) -> AsyncIterator[eio.TensorMap]:
        if self.streaming:
            async for chunk in self._rows[0].generation:
                yield self._response([chunk])
        else:
            yield await self

    def _response(self, chunks: list[Chunk], whole: bool = False) -> eio.TensorMap:
        ids, logprobs = [], []
        for row, chunk in zip(self._rows, chunks, strict=True):
            if chunk.finish == "cancelled":  # no tensor could say that the answer was cut short
                raise EngineError("the request was cancelled before its answer was complete")
            answer = [token for token in chunk.tokens if token != row.end]
            ids.append([*row.generation.prompt, *answer] if whole and row.echoes else answer)
            logprobs.append([each.logprob for each in chunk.logprobs[: len(answer)]])
        response = eio.TensorMap()
        response["output_ids"] = padded(ids, [row.pad for row in self._rows], np.int32)
        response["sequence_length"] = np.array([[len(each)] for each in ids], np.int32)
        if self._logprobs:
            table = padded(logprobs, [0] * len(logprobs), np.float32)
            response["cum_log_probs"], response["output_log_probs"] = table.sum(-1), table
        return response


def padded(rows: list[list[Any]], pads: list[int], dtype: type[np.generic]) -> NDArray[Any]:
    width = max(map(len, rows))
    return np.array([[row + [pad] * (width - len(row))] for row, pad in zip(rows, pads, strict=True)], dtype)
