import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import engine_io as eio
from tests.cli.invoke import invoke
from tests.runtime.models import INCREMENT, TWO_OUTPUTS, identity

pytestmark = pytest.mark.usefixtures("onnx_file")

X = np.float32([[0.1, 2, 3], [4, 5, 6]])


def y_of(*args):
    result = invoke("run", *args, "--json")
    assert result.status == 0, result.err
    return result.json["outputs"]["y"]["values"]


WRITERS = {
    "in.npy": lambda path: np.save(path, X),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X.astype(">f4"))),
    "in.npz": lambda path: np.savez(path, x=X),
    "in.safetensors": lambda path: safetensors.numpy.save_file({"x": X}, path),
    "named.json": lambda path: path.write_text('{"x": [[0.1, 2, 3], [4, 5, 6]]}'),
    "bare.json": lambda path: path.write_text("[[0.1, 2, 3], [4, 5, 6]]", encoding="utf-16"),
    "folder": lambda path: (path.mkdir(), np.save(path / "x.npy", X)),
    "a=b.npy": lambda path: np.save(path, X),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("option", ["--input=x={}", "--input={}", "--inputs={}"])
def test_each_kind_of_file_is_read_each_way(name, option):
    WRITERS[name](Path(name))
    assert y_of("increment.onnx", option.format(name)) == (X + 1).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "x=[[1, 1, 1]]",
        " x = [[1,1,1.0]] ",
        "[[1,1,1]]",
        "x=TensorType<x86, nchw, f32>[1, 3] = 1",
        "tensortype<x86,nchw,f16>[1,3]=[1,1,1]",
    ],
)
def test_values_and_literals_are_read(text):
    assert y_of("increment.onnx", "-i", text) == [[2, 2, 2]]


def test_a_scalar_and_a_name_with_an_equals_sign(onnx_file):
    onnx_file("m.onnx", 'g (float "a=b") => (float y) { y = Neg("a=b") }')
    assert y_of("m.onnx", "-i", "a=b=-1e3") == 1000


def test_raw_bytes_take_their_type_and_shape_from_the_model(onnx_file):
    X.tofile("x.bin")
    assert y_of("increment.onnx", "-i", "x=x.bin") == (X + 1).tolist()
    onnx_file("m.onnx", identity(shape="[a,b]"))
    assert "--shapes" in invoke("run", "m.onnx", "-i", "x=x.bin").err
    assert y_of("m.onnx", "-i", "x=x.bin", "--shapes", "x:3x2") == X.reshape(3, 2).tolist()


def test_inputs_go_by_name_and_single_ones_override_the_file():
    np.savez("both.npz", b=X, a=X * 3)
    assert y_of("subtract.onnx", "-i", "b=both.npz", "-i", "a=both.npz") == (X * 3 - X).tolist()
    assert y_of("subtract.onnx", "--inputs", "both.npz", "-i", "a=[[0,0,0],[0,0,0]]") == (-X).tolist()


def test_a_lossy_conversion_needs_cast():
    np.save("x.npy", X.astype(np.float64))
    assert "--cast" in invoke("run", "increment.onnx", "-i", "x=x.npy").err
    assert y_of("increment.onnx", "-i", "x=x.npy", "--cast") == (X + 1).tolist()


def test_random_fills_what_is_not_given_and_can_be_saved():
    np.save("b.npy", X)
    y = y_of("subtract.onnx", "-i", "b=b.npy", "--random", "--save-inputs", "feed.npz")
    assert y == (np.load("feed.npz")["a"] - X).tolist()
    assert np.shape(y_of("subtract.onnx", "--random", "--shapes", "b:7x3")) == (7, 3)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("y.npy", np.load),
        ("y.npz", lambda path: np.load(path)["y"]),
        ("y.safetensors", lambda path: safetensors.numpy.load_file(path)["y"]),
        ("y.json", lambda path: np.float32(json.loads(Path(path).read_text())["y"])),
    ],
)
def test_outputs_are_saved_and_a_failed_run_leaves_the_file_alone(name, read):
    assert invoke("run", "increment.onnx", "-i", f"x={X.tolist()}", "-o", name).status == 0
    assert invoke("run", "increment.onnx", "-i", "x=[1]", "-o", name).status == 2
    np.testing.assert_array_equal(read(name), X + 1, strict=True)


def test_a_failure_on_random_inputs_says_that_they_may_be_the_cause(onnx_file):
    onnx_file("m.onnx", "g (float[1,w] x) => (float[?] y) { to = Constant<value_ints=[5]>()  y = Reshape(x, to) }")
    assert "The inputs were made up" in invoke("run", "m.onnx", "--random").err
    assert len(y_of("m.onnx", "--random", "--shapes", "w:5")) == 5


def test_only_picks_outputs(onnx_file):
    onnx_file("m.onnx", TWO_OUTPUTS)
    assert list(invoke("run", "m.onnx", "--random", "--only", "minus", "--json").json["outputs"]) == ["minus"]


def test_the_screen_has_the_inputs_the_outputs_and_the_backend():
    result = invoke("run", "increment.onnx", "-i", "x=[[1,2,3]]")
    assert result.out.split()[-3:] == [*"234"]
    assert [line.split()[-3:] for line in result.out.splitlines() if "FP32" in line] == [[*"123"], [*"234"]]
    assert "with onnxruntime on the CPU" in result.err


def test_json_is_strict_even_of_nan(onnx_file):
    onnx_file("m.onnx", "g (float[n] x) => (float[n] y) { y = Log(x) }")
    assert y_of("m.onnx", "-i", "x=[-1,0,1]") == ["NaN", "-Infinity", 0]


def test_explain_says_what_is_done_and_why():
    np.save("x.npy", X.astype(np.float16))
    args = "run", "increment.onnx", "-i", "x=x.npy", "--explain"
    reason = "it is FP16, and the engine takes FP32"
    assert {"name": "x", "role": "input", "action": "cast", "reason": reason} in invoke(*args, "--json").json["explain"]
    assert reason in invoke(*args).out


def test_against_compares_with_a_second_model(onnx_file):
    onnx_file("other.onnx", INCREMENT.replace("1.0", "1.5"))
    args = "run", "increment.onnx", "--random", "--against", "other.onnx"
    result = invoke(*args, "--json")
    assert (result.status, result.json["comparison"]["tensors"]["y"]["max_abs"]) == (1, pytest.approx(0.5))
    assert "DIFFERS" in invoke(*args).out
    assert invoke(*args, "--atol", 0.6).status == 0


def test_a_plan_or_a_built_model_is_held_against_its_source(trt, tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_IO_CACHE", str(tmp_path / "cache"))
    Path("m.plan").write_bytes(trt.make_plan(INCREMENT))
    for first in (
        ["m.plan", "--device", 1],
        ["increment.onnx", "--backend", "tensorrt", "--device", 1, "--max-shapes", "x:4x3"],
    ):
        result = invoke("run", *first, "--random", "--against", "increment.onnx")
        assert result.status == 0, result.err
        assert "tensorrt on GPU 1" in result.err
        assert "onnxruntime on the CPU" in result.err


def test_tensorrt_is_hinted_at_only_where_it_could_run_and_no_backend_was_chosen(trt, sim):
    args = "run", "increment.onnx", "--random"
    assert "--backend tensorrt" in invoke(*args).err
    assert "tensorrt" not in invoke(*args, "--backend", "onnxruntime").err
    sim.no_device = True
    assert "tensorrt" not in invoke(*args).err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("missing.onnx --random", "missing.onnx"),
        ("x.npy --random", "x.npy"),
        ("increment.onnx", 'input "x": expected FP32 (batch, 3), got nothing'),
        ("increment.onnx -i xx=x.npy", 'did you mean "x"'),
        ("increment.onnx -i x=", "got nothing"),
        ("increment.onnx -i x=gone.npy", 'input "x": cannot read "gone.npy"'),
        ("increment.onnx -i x=1,2,3", "such as 0.5 or [[1, 2]]"),
        ("increment.onnx -i x=[[1,2],[3]]", "differ in length"),
        ("increment.onnx -i x=[[1,2,null]]", "such as 0.5 or [[1, 2]]"),
        ("increment.onnx -i x=[[1,2,1e999]]", "1e999"),
        ("increment.onnx -o y.txt", "suffix"),
        ("increment.onnx -o gone/y.npy", "No such file"),
        ("increment.onnx --random -o -", "--json"),
        ("increment.onnx -i x=TensorType<x86,nchw,f31>[1]", "column"),
        ("increment.onnx -i x=x.npy -i x=x.npy", "twice"),
        ("increment.onnx -i x=x.npy --shapes x:1x3", "drop one"),
        ("increment.onnx -i x=x.npy -o x.npy", "would replace"),
        ("increment.onnx --random -o y.npz --save-inputs y.npz", "would replace"),
        ("increment.onnx --random -o y.txt", "suffix"),
        ("increment.onnx --random --only z", 'no output named "z"'),
        ("increment.onnx --random --shapes x:1x4", "fixed at 3"),
        ("increment.onnx --random --shapes x:9999999999999999x3", 'input "x"'),
        ("increment.onnx --random --backend tvm", "unknown backend"),
        ("increment.onnx --random --against subtract.onnx", 'model "subtract.onnx"'),
        ("subtract.onnx -i x.npy", "NAME=VALUE"),
        ("subtract.onnx --inputs x.npy", 'no input named "x"'),
        ("subtract.onnx -i a=x.npy -i b=[[1,2,3]]", "--no-check-dims"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(args, message):
    np.save("x.npy", X)
    result = invoke("run", *args.split())
    assert (result.status, result.out, result.err.count("error: ")) == (2, "", 1)
    assert result.err.startswith("error: ")
    assert message in result.err
    assert "unexpected" not in result.err
    np.testing.assert_array_equal(np.load("x.npy"), X)


def test_the_check_of_shared_dimensions_can_be_switched_off():
    assert y_of("subtract.onnx", "-i", "a=[[1,1,1],[2,2,2]]", "-i", "b=[[1,1,1]]", "--no-check-dims") == [
        [0] * 3,
        [1] * 3,
    ]


@pytest.mark.parametrize("args", ["-i x=in/x.npy -o in", "--inputs in -o in/x.npy", "--inputs in -o in"])
def test_saving_never_replaces_an_input_in_a_folder(args):
    eio.save_tensors("in", {"x": X})
    result = invoke("run", "increment.onnx", *args.split())
    assert (result.status, "would replace" in result.err) == (2, True)
    assert np.array_equal(np.load("in/x.npy"), X)


def test_values_are_typed_as_in_python(onnx_file):
    text = "g (bool[N] m, float[N] x, int64 k) => (bool[N] a, float[N] b, int64 c) "
    model = onnx_file("same.onnx", text + "{ a = Identity(m) b = Identity(x) c = Identity(k) }")
    feed = ["-i", "m=[True, false, 1]", "-i", "x=[.5, -inf, +2.]", "-i", "k=9007199254740993.0"]
    outputs = invoke("run", model, *feed, "--json").json["outputs"]
    assert [each["values"] for each in outputs.values()] == [[True, False, True], [0.5, "-Infinity", 2], 2**53 + 1]


def test_files_without_names_or_types_fit_what_they_meet():
    np.savez("x.npz", X)
    assert invoke("run", "increment.onnx", "--inputs", "x.npz", "-o", "y.json").status == 0
    np.savez("y.npz", X + 1)
    assert (invoke("diff", "y.json", "y.npz").status, invoke("diff", "x.npz", "y.json").status) == (0, 1)
    eio.save_tensors("whole.json", {"y": [1, 2]})
    np.save("near.npy", np.float32([1.0001, 2]))
    assert invoke("diff", "near.npy", "whole.json").status == 0
