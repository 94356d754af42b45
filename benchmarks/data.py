"""The functions that make and move host data, on FP32 tensors of 8 x 16 and of 4096 x 1024, against the NumPy call that
does the same with no checks; tensors as text; and the engine calls that the other topics leave out, on one Relu with
one thread. Polygraphy checks a feed only as it runs it."""

import json
import pickle
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnxruntime
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.common import TensorMetadata
from polygraphy.comparator import DataLoader
from polygraphy.logger import G_LOGGER

import engine_io as eio
from benchmarks import models
from benchmarks.binder import both
from benchmarks.timing import Row, versus


def moving(size, shape) -> Iterator[Row]:
    a, b = np.ones(shape, np.float32), np.ones(shape, np.float32)
    s, t = eio.as_tensor(a), eio.as_tensor(b)
    kinds = {f"x{n}": (shape, "fp32") for n in range(8)}
    for work, ours, theirs in [
        ("full", lambda: eio.full(shape, 1.5), lambda: np.full(shape, 1.5, np.float32)),
        ("fill", lambda: eio.fill(t, 1.5), lambda: b.fill(1.5)),
        ("copy", lambda: eio.copy(t, s), lambda: np.copyto(b, a)),
        ("clone", lambda: eio.clone(s), lambda: a.copy()),
        ("cast", lambda: eio.cast(s, "fp16"), lambda: a.astype(np.float16)),
        ("empty_map", lambda: eio.empty_map(kinds), lambda: {name: np.empty(shape, np.float32) for name in kinds}),
        ("pickle", lambda: pickle.loads(pickle.dumps(s, 5)), lambda: pickle.loads(pickle.dumps(a, 5))),
    ]:
        yield versus(f"`{work}`, {size}", "NumPy", ours, theirs, seconds=0.4)


def spelling(size, count) -> Iterator[Row]:
    values = np.random.default_rng(0).random(count, np.float32)
    literal, text = eio.format_tensor(values), json.dumps(values.tolist())
    yield versus(
        f"`format_tensor`, {size}", "`json`", lambda: eio.format_tensor(values), lambda: json.dumps(values.tolist())
    )
    yield versus(
        f"`parse_tensor`, {size}", "`json`", lambda: eio.parse_tensor(literal), lambda: np.float32(json.loads(text))
    )


def running(size, count) -> Iterator[Row]:
    engine, session = both(models.relus(1))
    feed, y = {"x0": np.ones((count, 16), np.float32)}, np.ones((count, 16), np.float32)
    out = {"y0": y}

    def into():
        bound = session.io_binding()
        bound.bind_cpu_input("x0", feed["x0"])
        bound.bind_output("y0", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
        session.run_with_iobinding(bound)

    yield versus(f"`run` with `out=`, {size}", "a new `IOBinding`", lambda: engine.run(feed, out=out), into)
    yield versus(f"`bind` and one run, {size}", "a new `IOBinding`", lambda: engine.bind(feed).run(), into)
    runner = OnnxrtRunner(session)
    runner.activate()
    for name in ("check", "explain"):
        yield versus(
            f"`{name}`, {size}",
            "Polygraphy's `infer`",
            partial(getattr(engine, name), feed),
            lambda: runner.infer(feed),
        )
    runner.deactivate()
    loader = DataLoader(input_metadata=TensorMetadata().add("x0", np.float32, y.shape))
    yield versus(
        f"`random_feed`, {size}",
        "Polygraphy's `DataLoader`",
        lambda: eio.random_feed(engine, {"x0": y.shape}),
        lambda: loader[0],
    )
    with ThreadPoolExecutor(1) as pool:
        ours, theirs = (lambda: engine.submit(feed).wait()), (lambda: pool.submit(session.run, None, feed).result())
        yield versus(f"`submit` and `wait`, {size}", "`session.run` in a thread pool", ours, theirs)


def rows() -> Iterator[Row]:
    yield from moving("small", (8, 16))
    yield from moving("large", (4096, 1024))
    yield from spelling("8 values", 8)
    yield from spelling("100,000 values", 100_000)
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        yield from running("small", 8)
        yield from running("large", 2**18)
    path = models.minilm()
    ours, theirs = (lambda: eio.load_engine(path)), (lambda: onnxruntime.InferenceSession(path))
    yield versus("`load_engine`, MiniLM", "`InferenceSession`", ours, theirs, seconds=3)
