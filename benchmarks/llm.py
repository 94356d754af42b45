"""SmolLM2-135M-Instruct on the CPU, greedy, with two threads each. Weights and caches are FP32 unless a row says not.

The mix is 32 requests of 32 random prompt tokens and 8 to 128 new ones (log-uniform), 8 at a time, in order of arrival.
Rivals take turns, and a row shows the turn with the median ratio: of three mixes or nine streams against
onnxruntime-genai and over HTTP, and of one mix or three streams elsewhere.

onnxruntime-genai and optimum run static batches, which prompts of one length spare any padding; genai's export has its
head pruned to the last position. llama.cpp is conda-forge's llama-server with 8 slots, over HTTP. That build's own
kernels use no AVX (it reports SSE3 alone), so its rows understate llama.cpp: one compiled for the machine was not
measured, and with quantised weights it may well win.

The rows of one token show what a route adds to a step; they include a new connection.

Each FP32 peer must give our first tokens for most requests. We run `engine-io export`'s default form unless a row says
not. The engine's time is that of `Binding.run`. Memory is the growth of a new process's resident set, without
mapped files: the system also caches the embedding's pages, up to 113 MB, as tokens touch them.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.timing import Row, race
from engine_io.llm import Sampling, load_llm
from tests.llm import real

THREADS, SLOTS, CONTEXT, ROUNDS = 2, 8, 1024, 3
PEERS = Path(__file__).with_name("llm_peers.py")
PIPELINE = """import sys, transformers
transformers.pipeline("text-generation", sys.argv[1])("Once upon a time", max_new_tokens=32, do_sample=False)"""
MIX, STREAM = "the mix, a token", "one stream of 128, a token"


def prompt(length, *seed):
    return np.random.default_rng(seed).integers(100, 49000, length).tolist()


def mix(seed):
    counts = np.exp(np.random.default_rng(seed).uniform(np.log(8), np.log(128), 32))
    return [(prompt(32, seed, index), round(count)) for index, count in enumerate(counts)]


def load(folder=None, reuse=False):
    return load_llm(folder or real.smol(), slots=SLOTS, context=CONTEXT, threads=THREADS, reuse=reuse)


def ours(llm):
    def run(jobs):
        generations = [llm.submit(ids, Sampling(max_tokens=count, ignore_eos=True)) for ids, count in jobs]
        return [list(generation.result().tokens) for generation in generations]

    return run


@contextmanager
def process(*command, **options):
    with subprocess.Popen([*map(str, command)], env=real.QUIET, stderr=subprocess.DEVNULL, **options) as child:
        try:
            yield child
        finally:
            child.terminate()


@contextmanager
def static_batches(name, venv, folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with process(venv / "python", PEERS, name, folder, THREADS, **pipes) as child:

        def run(jobs):
            print(
                json.dumps([jobs[at : at + SLOTS] for at in range(0, len(jobs), SLOTS)]), file=child.stdin, flush=True
            )
            return json.loads(child.stdout.readline())

        yield run


@contextmanager
def server(*command):
    """Starts a server on loopback, and yields a function that posts JSON to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, body=None):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        with direct.open(urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)) as response:
            return response.read()

    with process(*command, "--host", "127.0.0.1", "--port", port, stdout=subprocess.DEVNULL) as child:
        while True:
            assert child.poll() is None, f"{command} did not start"
            with suppress(OSError):
                post("/health")
                break
            time.sleep(0.1)
        yield post


def clients(count, request):
    def run(jobs):
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda job: request(*job), jobs))

    return run


@contextmanager
def llama_server(kind):
    tools = real.once(
        "llama.cpp",
        lambda f: real.call("micromamba", "create", "-qy", "-p", f, "-c", "conda-forge", "llama.cpp=*=cpu*"),
    )

    def convert(folder):
        folder.mkdir()
        python = real.venv("gguf", "torch==2.13.0", "gguf", "safetensors", "packaging") / "python"
        real.call(python, PEERS, "gguf", real.weights(), folder / "f32")
        real.call(tools / "bin/llama-quantize", folder / "f32", folder / "q8_0", "q8_0")

    options = ["-m", real.once("gguf", convert) / kind, "-np", SLOTS, "-c", SLOTS * CONTEXT, "-t", THREADS]
    options += ["--offline", "--no-webui", "--cache-ram", 0, *(["-ctk", "f32", "-ctv", "f32"] if kind == "f32" else [])]
    with server(tools / "bin/llama-server", *options) as post:
        fixed = {"temperature": 0, "top_k": 1, "ignore_eos": True, "cache_prompt": False, "return_tokens": True}

        def request(ids, count):
            return json.loads(post("/completion", {"prompt": ids, "n_predict": count, **fixed}))["tokens"]

        yield clients(SLOTS, request)


def compare(work, peer, mine, theirs, workloads, goal=None, same_tokens=True):
    turns, agreed = [], []
    for run in (mine, theirs):
        run([(prompt(32, 99, index), 4) for index in range(SLOTS)])
    for jobs in workloads:
        seconds, answers, counts = [], [], [count for _, count in jobs]
        for run in (mine, theirs):
            time.sleep(0.3)  # the other's threads stop spinning
            start = time.perf_counter()
            answers.append(run(jobs))
            seconds.append((time.perf_counter() - start) / sum(counts))
            assert [*map(len, answers[-1])] == counts
        turns.append(seconds)
        agreed += [a[:8] == b[:8] for a, b in zip(*answers, strict=True)]
    assert not same_tokens or statistics.mean(agreed) > 0.6, f"{peer} computes something else"
    return Row(work, peer, *sorted(turns, key=lambda turn: turn[0] / turn[1])[len(turns) // 2], goal)


def against_peers(mixes) -> Iterator[Row]:
    streams = [[(prompt(32, 7, index), 128)] for index in range(3 * ROUNDS)]
    pruned = real.genai_export("genai-pruned", "prune_lm_head=true")
    with load() as llm:
        with static_batches("genai", real.genai_venv(), pruned) as genai:
            before = llm.stats()
            yield (whole := compare(MIX, "onnxruntime-genai", ours(llm), genai, mixes, 1 / 2))
            after = llm.stats()
            share = (after.engine_seconds - before.engine_seconds) / (after.step_seconds - before.step_seconds)
            yield Row("floor of the mix: the engine's time alone", whole.peer, whole.ours * share, whole.theirs)
            yield compare(STREAM, "onnxruntime-genai", ours(llm), genai, streams, 1 / 0.97)
            mixes, streams = mixes[:1], streams[:3]
            with load(pruned) as same_graph:
                yield compare(f"{MIX}, both on genai's export", "onnxruntime-genai", ours(same_graph), genai, mixes)
        with static_batches("optimum", real.optimum_venv(), real.optimum_export()) as optimum:
            yield compare(MIX, "optimum", ours(llm), optimum, mixes, 1 / 2)
        with llama_server("f32") as llama:
            yield compare(MIX, "llama.cpp", ours(llm), llama, mixes, 1 / 2)
        with llama_server("q8_0") as llama:
            for work, workloads in (MIX, mixes), (STREAM, streams):
                yield compare(work, "llama.cpp, Q8_0 weights and FP16 cache", ours(llm), llama, workloads, None, False)


def over_http(mixes) -> Row:
    options = "--slots", SLOTS, "--context", CONTEXT, "--threads", THREADS, "--name", "smol"
    with server(sys.executable, "-m", "engine_io", "serve", real.smol(), *options) as post:
        shifts = iter(range(10**6))

        def request(ids, count):
            ids = [100 + next(shifts), *ids[1:]]  # no prefix to reuse
            body = {"model": "smol", "prompt": ids, "max_tokens": count, "temperature": 0, "ignore_eos": True}
            return range(json.loads(post("/v1/completions", body))["usage"]["completion_tokens"])

        work = f"{MIX}, over HTTP, all at once"
        return compare(work, "ours, one at a time", clients(32, request), clients(1, request), mixes, 1 / 3, False)


def commands() -> Iterator[Row]:
    """Whole processes."""

    def seconds(*command):
        start = time.perf_counter()
        real.call(*command)
        return time.perf_counter() - start

    with TemporaryDirectory() as scratch:
        mine = seconds(sys.executable, "-m", "engine_io", "export", real.weights(), "-o", f"{scratch}/ours")
        optimum = real.optimum_venv() / "optimum-cli", "export", "onnx", "--task", "text-generation-with-past"
        yield Row(
            "`export`", "`optimum-cli export`", mine, seconds(*optimum, "-m", real.weights(), f"{scratch}/theirs")
        )
    options = "--max-tokens", 32, "--threads", THREADS
    mine = seconds(sys.executable, "-m", "engine_io", "generate", real.smol(), "Once upon a time", *options)
    yield Row(
        "`generate`, 32 tokens",
        "a transformers pipeline",
        mine,
        seconds(real.genai_venv() / "python", "-c", PIPELINE, real.weights()),
    )


def text_routes() -> Iterator[Row]:
    """One token for a prompt that is in the cache, so that the route is as much of the time as it can be."""
    options = "--context", CONTEXT, "--threads", THREADS, "--name", "smol"
    messages, one = [{"role": "user", "content": "Hello"}], {"max_tokens": 1, "temperature": 0}
    with load(reuse=True) as llm, server(sys.executable, "-m", "engine_io", "serve", real.smol(), *options) as post:

        def direct(ids):
            return lambda: llm.submit(ids, Sampling(max_tokens=1)).result()

        chat, plain = direct(llm.tokenizer.chat(messages)), direct("Hello")
        for path, body, same in [
            ("/v1/chat/completions", {"messages": messages}, chat),
            ("/v1/chat/completions", {"messages": messages, "stream": True}, chat),
            ("/v1/completions", {"prompt": "Hello"}, plain),
            ("/v2/models/smol/generate", {"text_input": "Hello"}, plain),
            ("/v2/models/smol/generate_stream", {"text_input": "Hello"}, plain),
        ]:
            times = []
            for call in (partial(post, path, body | one), same):
                time.sleep(0.3)  # the other's threads stop spinning
                times += race(call)
            yield Row(f"one token by `{path}`{', streamed' * ('stream' in body)}", "`llm.submit`", *times)


def overhead() -> Row:
    with load() as llm:
        generations = [llm.submit(prompt(32, 5, row), Sampling(ignore_eos=True)) for row in range(SLOTS)]
        marks = []
        for _ in range(2):
            time.sleep(3)
            marks.append(llm.stats())
        assert marks[1].running == SLOTS
        for generation in generations:
            generation.cancel()
    steps, whole, engine = (
        getattr(marks[1], f) - getattr(marks[0], f) for f in ("steps", "step_seconds", "engine_seconds")
    )
    return Row("outside the engine, a step of 8", "the whole step", (whole - engine) / steps, whole / steps, 0.03)


def next_turn() -> Row:
    def first_token(llm, seed):
        history = prompt(496, 6, seed)
        history += ours(llm)([(history, 16)])[0]
        start = time.perf_counter()
        ours(llm)([(history + prompt(24, 8, seed), 1)])
        return time.perf_counter() - start

    with load(reuse=True) as warm, load() as cold:
        times = [[first_token(llm, seed) for llm in (warm, cold)] for seed in range(7)]
    return Row("first token, 24 tokens after 512 of history", "ours, without reuse", *np.median(times, 0), 1 / 5)


def resident_sets():
    import onnxruntime  # noqa: F401  (the libraries are not the model's memory)

    def resident():
        _, pages, of_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
        return (pages - of_files) * os.sysconf("SC_PAGE_SIZE")

    start, sizes = resident(), []
    with load(reuse=True) as llm:
        for wave in range(44):
            generations = [llm.submit(prompt(2 + n, wave, n), Sampling(max_tokens=2 + n % 7)) for n in range(25)]
            for generation in generations[::3]:
                next(iter(generation))
                generation.cancel()
            for generation in generations:
                generation.result()
            sizes.append(resident() - start)
    return sizes[3], sizes[-1], llm.cache_bytes


def memory() -> Iterator[Row]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        before, after, slab = fresh.submit(resident_sets).result()
    weights = (real.smol() / "model.onnx.data").stat().st_size
    yield Row(
        "memory after 1,000 more requests, a third cancelled", "ours, after the first 100", after, before, 1.02, "B"
    )
    yield Row("memory then", "the weights' file and the slab", after, weights + slab, None, "B")


def rows() -> Iterator[Row]:
    mixes = [mix(seed) for seed in range(ROUNDS)]
    yield from against_peers(mixes)
    yield over_http(mixes)
    yield from text_routes()
    yield from commands()
    yield overhead()
    yield next_turn()
    yield from memory()
