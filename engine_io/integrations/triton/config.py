"""Triton's model configuration for a set of inputs and outputs, as JSON and as config.pbtxt."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from engine_io.errors import ArgumentError, DTypeError, quoted
from engine_io.types.spec import TensorSpec

Specs = Mapping[str, TensorSpec]

_ENUMS = ("data_type", "kind")


def model_config(name: str, inputs: Specs, outputs: Specs, max_batch: int) -> dict[str, Any]:
    """With a `max_batch`, the first axis of every tensor counts rows, and is left out of its dims."""
    return {
        "name": name,
        "max_batch_size": max_batch,
        "input": [_tensor("input", spec, max_batch) | {"optional": spec.optional} for spec in inputs.values()],
        "output": [_tensor("output", spec, max_batch) for spec in outputs.values()],
    }


def _tensor(role: str, spec: TensorSpec, max_batch: int) -> dict[str, Any]:
    subject = f"{role} {quoted(spec.name)}"
    if spec.dtype.protocol is None:
        raise DTypeError(f"{subject} is {spec.dtype}, which the inference protocol lacks; add a cast to the model")
    shape = (-1,) if spec.shape is None else spec.shape
    if max_batch:
        if shape[:1] != (-1,):
            raise ArgumentError(f"batching needs a free first axis, and {subject} is {spec}; leave out --max-batch")
        if max_batch > (most := max((high[0] for _, _, high in spec.ranges), default=max_batch)):
            raise ArgumentError(f"{subject} takes at most {most} rows, got --max-batch {max_batch}; lower it")
        shape = shape[1:]
    return {"name": spec.name, "data_type": f"TYPE_{spec.dtype.protocol}", "dims": [*shape]}


def pbtxt(config: Mapping[str, Any]) -> str:
    """`config` in protobuf's text format."""
    return "".join(f"{line}\n" for line in _lines(config))


def _lines(message: Mapping[str, Any]) -> Iterator[str]:
    for key, value in message.items():
        repeated = value if isinstance(value, list) and key not in ("dims", "shape") else [value]
        if all(isinstance(each, Mapping) for each in repeated):
            for each in repeated:
                yield from (f"{key} {{", *(f"  {line}" for line in _lines(each)), "}")
        elif isinstance(value, str) and key not in _ENUMS:
            text = "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in value.encode())
            yield f'{key}: "{text}"'
        elif value is not False:
            yield f"{key}: {'true' if value is True else value}"
