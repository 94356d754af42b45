"""Loading a model, and the choice of its backend."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from engine_io.backends.source import ModelLike, Source
from engine_io.backends.tensorrt.plan import is_plan
from engine_io.errors import ArgumentError, LoadError, listed, quoted
from engine_io.runtime.backend import Backend
from engine_io.runtime.engine import Engine

_BACKENDS = {"onnxruntime": "onnxruntime", "ort": "onnxruntime", "tensorrt": "tensorrt", "trt": "tensorrt"}
_PLAN_SUFFIXES = (".plan", ".engine", ".trt")


def load_engine(
    path_or_bytes: ModelLike,
    backend: str | None = None,
    threads: int | None = None,
    device: int = 0,
    plugins: Sequence[str | os.PathLike[str]] = (),
    allow_host_code: bool = False,
    *,
    contexts: int | None = None,
    graphs: bool = True,
    check_dims: bool = True,
    **build_options: Any,
) -> Engine:
    """Load a TensorRT plan, which runs on GPU `device`, or an ONNX model.

    An ONNX model runs on ONNX Runtime's CPU provider with `threads` threads. With `backend="tensorrt"` it is built into
    a cached plan first, by `build_options` as `build_engine` takes them. `allow_host_code` lets a plan run the native
    code that it carries. `contexts` bounds the runs in progress at once, `graphs=False` turns CUDA graphs off, and
    `check_dims=False` lets inputs disagree on a dimension that the model names alike.
    """
    for name, count in (("threads", threads), ("contexts", contexts)):
        if count is not None and (type(count) is not int or count < 1):
            raise ArgumentError(f"{name} must be a whole number of 1 or more, got {quoted(count)}")
    if backend is not None and str(backend).lower() not in _BACKENDS:
        raise ArgumentError(f'unknown backend {quoted(backend)}; use "onnxruntime" or "tensorrt"')
    source = Source.of(path_or_bytes)
    planned = is_plan(source.data) or (source.path is not None and source.path.suffix.lower() in _PLAN_SUFFIXES)
    chosen = _BACKENDS[backend.lower()] if backend else "tensorrt" if planned else "onnxruntime"
    if build_options and (planned or chosen != "tensorrt"):
        raise ArgumentError(
            f'{listed(build_options)}: other options are for building an ONNX model with backend="tensorrt"'
        )
    plugins = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    opened: Backend
    if chosen == "tensorrt":
        from engine_io.backends.tensorrt.backend import TensorRTBackend

        plan = source.data
        if not planned:
            from engine_io.backends.tensorrt.cache import cached_plan

            plan = memoryview(cached_plan(path_or_bytes, device=device, plugins=plugins, **build_options))
        opened = TensorRTBackend(plan, source.label, device, plugins, allow_host_code)
    elif planned:
        raise LoadError(f"cannot load {source.label}: it is a TensorRT plan, which ONNX Runtime does not run")
    elif device or plugins:
        raise ArgumentError('ONNX Runtime runs on the CPU here, with no device or plugins; pass backend="tensorrt"')
    else:
        from engine_io.backends.onnxruntime import OnnxRuntimeBackend

        opened = OnnxRuntimeBackend(source, threads)
    return Engine(opened, contexts, graphs, check_dims)
