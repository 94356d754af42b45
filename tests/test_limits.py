"""Input past each limit is refused by name, in a process that has little memory and little time."""

import subprocess
import sys

import pytest

CAPPED = """
import json, resource, struct
from pathlib import Path
import engine_io as eio
from engine_io import limits

def load(name, data):
    Path(name).write_bytes(data)
    eio.load_tensors(name)

def safetensors(header):
    text = json.dumps(header).encode()
    load("t.safetensors", struct.pack("<Q", len(text)) + text)

def nested(depth):
    return b"[" * depth + b"]" * depth

def subgraphs(depth):
    graph = b""
    for _ in range(depth):
        for tag in b"\\x32\\x2a\\x0a":  # a graph, in an attribute, in a node
            graph = bytes([tag, len(graph) & 127 | 128, len(graph) >> 7]) + graph
    return bytes([0x3A, len(graph) & 127 | 128, len(graph) >> 7]) + graph

EMPTY = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
try:
    %s
except eio.EngineIOError as error:
    print(error)
"""
REQUEST = "from engine_io.serve import decode_request; decode_request(%s)"


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        ("eio.empty((1,) * 33)", "at most 32"),
        ("eio.empty((2**40, 2**40))", "overflow"),
        ("eio.empty(2**40)", "out of CPU memory"),
        ("eio.parse_tensor('TensorType<x86, nchw, f32>[' + '1, ' * 10**5 + '1] = 0')", "32"),
        ("eio.parse_tensor('TensorType<x86, nchw, f32>[1000000, 1000000] = [1]')", "values"),
        ("load('t.json', b'{\"x\": ' + nested(10**6) + b'}')", "nest"),
        ("load('t.safetensors', struct.pack('<Q', limits.MAX_HEADER_BYTES + 1) + b'{}')", "header"),
        ("safetensors({str(n): EMPTY for n in range(limits.MAX_TENSORS + 1)})", "100,000"),
        ("safetensors({'x': {**EMPTY, 'shape': [2**40], 'data_offsets': [0, 2**42]}})", "t.safetensors"),
        ("eio.load_engine(subgraphs(1000))", "nested"),
        (REQUEST % "b'{\"inputs\": ' + nested(10**6) + b'}'", "nest"),
        (
            REQUEST
            % "json.dumps({'inputs': [{'name': 'x', 'datatype': 'FP32', 'shape': [2**40], 'data': [1]}]}).encode()",
            '"x"',
        ),
    ],
)
def test_it_is_refused_quickly(tmp_path, attempt, message):
    done = subprocess.run([sys.executable, "-c", CAPPED % attempt], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert message in done.stdout
