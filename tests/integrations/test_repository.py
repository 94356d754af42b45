import ast

import numpy as np
import onnx
import pytest
from google.protobuf import text_format

import engine_io as eio
from engine_io.integrations.triton.config import pbtxt
from tests.cli.invoke import invoke
from tests.llm.tiny import make_tiny
from tests.serve.client import save_model
from tests.serve.models import PAIR


def written(model, *options):
    result = invoke("triton", model, "-o", model.parent / "models", *options)
    assert result.status == 0, result.err
    (folder,) = (model.parent / "models").iterdir()
    (model_class,) = ast.parse((folder / "1/model.py").read_text()).body[1:]
    fields = {line.targets[0].id: ast.literal_eval(line.value) for line in model_class.body}
    return folder, " ".join((folder / "config.pbtxt").read_text().split()), fields


def test_the_configuration_comes_from_the_engine(tmp_path):
    folder, config, fields = written(save_model(tmp_path / "pair.onnx", PAIR), "--threads", 1, "--cast")
    assert folder.name == "pair" and "max_batch_size: 0" in config and "dynamic_batching" not in config
    assert 'input { name: "x" data_type: TYPE_FP32 dims: [-1, 3] }' in config and "KIND_CPU" in config
    assert fields["cast"] and fields["options"]["threads"] == 1


def test_batching_takes_the_first_axis(tmp_path):
    _, config, _ = written(save_model(tmp_path / "pair.onnx", PAIR), "--max-batch", 8)
    assert "max_batch_size: 8" in config and "dims: [3]" in config and "dynamic_batching { }" in config


def test_a_plan_runs_on_a_gpu_and_bounds_the_batch(tmp_path, trt):
    plan = tmp_path / "pair.plan"
    plan.write_bytes(trt.make_plan(PAIR, profiles=[{"x": ((1, 3), (2, 3), (4, 3))}]))
    assert "at most 4 rows" in invoke("triton", plan, "-o", tmp_path / "models", "--max-batch", 8).err
    assert "KIND_GPU" in written(plan, "--max-batch", 4)[1]


def test_weights_beside_a_model_come_with_it_whatever_its_name(tmp_path):
    model = onnx.load(save_model(tmp_path / "a.onnx", "g (float[400] x) => (float[400] y) { y = Add(x, w) }"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(400, 7, np.float32), "w"))
    path = tmp_path / 'it\'s "é" {x}.onnx'
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    folder, _, fields = written(path)
    (tmp_path / "weights.bin").unlink()
    with eio.load_engine(folder / "1" / fields["path"]) as engine:
        assert engine.run({"x": np.ones(400, np.float32)})["y"].numpy().tolist() == [8] * 400


def test_a_language_model_streams_unless_told_not_to(tmp_path):
    folder, config, fields = written(make_tiny(tmp_path / "tiny"), "--slots", 3)
    assert "decoupled: true" in config and "max_batch_size: 3" in config
    assert (folder / "1" / fields["path"] / "tokenizer.json").exists()


def test_names_stay_text_in_the_configuration():
    name = 'a" } \\ \n é'
    assert text_format.Parse(pbtxt({"name": name}), onnx.TensorProto()).name == name


@pytest.mark.parametrize(("name", "cause"), [("taken", "exists already"), ("../up", "--name"), ("..", "--name")])
def test_nothing_is_overwritten_or_written_elsewhere(tmp_path, name, cause):
    model = save_model(tmp_path / "pair.onnx", PAIR)
    (tmp_path / "models/taken").mkdir(parents=True)
    before = sorted(tmp_path.rglob("*"))
    result = invoke("triton", model, "-o", tmp_path / "models", "--name", name)
    assert result.status == 2 and cause in result.err and sorted(tmp_path.rglob("*")) == before
