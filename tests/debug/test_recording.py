import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import engine_io as eio
from tests.cli.invoke import invoke
from tests.runtime.models import model

ROOT = "g (float[n] x) => (float[n] y) { y = Sqrt(x) }"
PICK = "g (int64[n] at) => (float[n] y) { table = Constant<value_floats=[5.0, 7.0]>()  y = Gather(table, at) }"
GOOD, BAD = np.float32([4, 9]), np.float32([4, -1])


def through_a_binding(engine, feed):
    binding = engine.bind({name: np.ones_like(value) for name, value in feed.items()})
    for name, value in feed.items():
        eio.copy(binding.inputs[name], value)
    return binding.run()


WAYS = [lambda engine, feed: engine.run(feed), lambda engine, feed: engine.submit(feed).wait(), through_a_binding]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "records"


@pytest.fixture
def load(folder):
    return lambda text, **options: eio.load_engine(model(text).SerializeToString(), record=folder, **options)


def saved(folder, pattern):
    return [eio.load_tensors(path) for path in sorted(folder.glob(f"*{pattern}.safetensors"))]


@pytest.mark.parametrize("run", WAYS)
def test_a_run_that_gives_nan_is_saved_and_a_good_one_is_not(load, folder, run):
    engine = load(ROOT)
    eio.assert_close(run(engine, {"x": GOOD}), {"y": [2, 3]})
    assert not list(folder.iterdir())
    eio.assert_close(run(engine, {"x": BAD}), {"y": [2, np.nan]})
    (inputs,), (outputs,) = saved(folder, "nan.inputs"), saved(folder, "nan.outputs")
    eio.assert_close({**inputs, **outputs}, {"x": BAD, "y": [2, np.nan]})


@pytest.mark.parametrize("run", WAYS)
def test_a_run_that_fails_is_saved_with_its_error_and_fails_again_in_replay(load, folder, tmp_path, run):
    with pytest.raises(eio.EngineError, match="out of data bounds"):
        run(load(PICK), {"at": np.array([0, 9])})
    (error,), (inputs,) = folder.glob("*failed.error.txt"), folder.glob("*.inputs.safetensors")
    assert "out of data bounds" in error.read_text()
    (tmp_path / "pick.onnx").write_bytes(model(PICK).SerializeToString())
    replay = invoke("run", tmp_path / "pick.onnx", "--inputs", inputs)
    assert replay.status == 2
    assert "out of data bounds" in replay.err


@pytest.mark.parametrize("method", ["run", "submit", "bind"])
def test_a_refused_feed_is_saved_as_far_as_it_can_be_read(load, folder, method):
    start = getattr(load(ROOT), method)
    with pytest.raises(eio.TensorNameError):
        start({"x": [0.1], "extra": "text", "absent": None})
    with pytest.raises(eio.ArgumentError):
        start(GOOD)
    first, second = saved(folder, "failed.inputs")
    eio.assert_close(first, {"x": np.float32([0.1])})
    assert not second


@pytest.mark.parametrize("bound", [False, True])
def test_state_is_saved_as_it_was_before_the_run(load, folder, bound):
    engine, state = load(ROOT), eio.clone(BAD)
    engine.bind({"x": state}, out={"y": state}).run() if bound else engine.run({"x": state}, out={"y": state})
    eio.assert_close(state, [2, np.nan])
    eio.assert_close(saved(folder, "inputs")[0], {"x": BAD})


def test_old_good_runs_make_way_and_bad_ones_and_other_files_stay(load, folder):
    folder.mkdir()
    (folder / "mine-ok.inputs.safetensors").write_text("not a record")
    load(ROOT).run({"x": BAD})
    for first in (0, 10):  # the second engine counts the files of the first
        engine = load(ROOT, record_all=True, record_limit=100_000)
        for n in range(first, first + 10):
            engine.run({"x": np.full(3000, n, np.float32)})
    (folder / "mine-ok.inputs.safetensors").unlink()
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 100_000
    assert [each["x"][0].item() for each in saved(folder, "ok.inputs")] == [17, 18, 19]
    assert (len(saved(folder, "ok.outputs")), len(saved(folder, "nan.inputs"))) == (3, 1)


def test_a_full_folder_says_so_once_and_spoils_no_run(load, folder, caplog):
    engine = load(ROOT, record_limit=20_000)
    for _ in range(6):
        eio.assert_close(engine.run({"x": BAD}), {"y": [2, np.nan]})
    assert len(saved(folder, "inputs")) == 2
    assert caplog.text.count("raise record_limit") == 1


def test_a_folder_that_cannot_be_written_spoils_no_run(load, folder, caplog):
    engine = load(ROOT)
    shutil.rmtree(folder)
    folder.write_text("")
    eio.assert_close(engine.run({"x": BAD}), {"y": [2, np.nan]})
    assert "cannot record" in caplog.text
    with pytest.raises(eio.FileError, match="cannot record to"):
        load(ROOT)


def test_threads_each_get_a_record_of_their_own(load, folder):
    engine = load(ROOT, record_all=True)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: engine.run({"x": [n * n]}), range(24)))
    pairs = zip(saved(folder, "inputs"), saved(folder, "outputs"), strict=True)
    assert sorted((x["x"].item(), y["y"].item()) for x, y in pairs) == [(n * n, n) for n in range(24)]


def test_gpu_tensors_on_a_stream_are_saved(trt, folder):
    with eio.load_engine(trt.make_plan(ROOT), record=folder) as engine:
        stream = eio.Stream()
        engine.run({"x": eio.to(BAD, "gpu", stream=stream)}, location="gpu", stream=stream)
    eio.assert_close({**saved(folder, "inputs")[0], **saved(folder, "outputs")[0]}, {"x": BAD, "y": [2, np.nan]})


def test_an_engine_that_does_not_record_is_the_plain_class():
    assert type(eio.load_engine(model(ROOT).SerializeToString())) is eio.Engine
