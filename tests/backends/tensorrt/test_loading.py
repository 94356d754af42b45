import json
import subprocess
import sys

import pytest

import engine_io as eio
from tests.backends.tensorrt.models import DOUBLE, TWO_PROFILES, assert_equal, rows, save
from tests.cli.invoke import invoke
from tests.doubles.tensorrt.graph import as_model
from tests.doubles.tensorrt.plan import make_plan

FLAVOURS = ["10.0", "11", "lean", "dispatch", "rtx"]


def with_ultralytics_header(plan):
    header = json.dumps({"names": {"0": "cat"}, "imgsz": [640, 640]}).encode()
    return len(header).to_bytes(4, "little") + header + plan


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_every_flavour_runs_its_plans(trt, load, flavour):
    trt.use(flavour)
    engine = load(DOUBLE, TWO_PROFILES)
    for count in (2, 8, 2, 2, 2, 8):
        assert_equal(engine.run({"x": rows(count)})["y"], 2 * rows(count))
    assert engine.backend == "tensorrt" and engine.details["runtime"].startswith(trt.module.__name__ + " ")
    assert not trt.logged


@pytest.mark.parametrize(
    ("installed", "built_by", "chosen"),
    [
        (FLAVOURS[1:], "11", "tensorrt"),
        (FLAVOURS[1:], "rtx", "tensorrt_rtx"),
        (["rtx", "dispatch", "lean"], "11", "tensorrt_lean"),
    ],
)
def test_the_magic_chooses_among_the_installed_modules(trt, load, installed, built_by, chosen):
    trt.use(*installed)
    assert load(DOUBLE, flavour=built_by).details["runtime"].split()[0] == chosen


@pytest.mark.parametrize(("installed", "built_by", "extra"), [("11", "rtx", "rtx"), ("rtx", "11", "tensorrt")])
def test_a_plan_for_a_module_that_is_missing_names_the_extra(trt, load, installed, built_by, extra):
    trt.use(installed)
    with pytest.raises(eio.MissingPackageError, match=f'"{extra}" extra'):
        load(DOUBLE, flavour=built_by)


def test_a_module_that_is_installed_and_broken_is_not_called_missing(trt, tmp_path, monkeypatch):
    plan = trt.use("11").make_plan(DOUBLE, flavour="11")
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.11: no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt")
    with pytest.raises(eio.MissingPackageError, match=r"does not import: libnvinfer\.so\.11"):
        eio.load_engine(plan)


@pytest.mark.parametrize("wrap", [bytes, with_ultralytics_header])
def test_a_plan_is_told_by_its_contents_and_its_file_may_then_go(trt, tmp_path, wrap):
    path = tmp_path / "model.bin"
    path.write_bytes(wrap(trt.make_plan(DOUBLE)))
    with eio.load_engine(path) as engine:
        path.write_bytes(b"")
        assert_equal(engine.run({"x": rows(1)})["y"], 2 * rows(1))


@pytest.mark.parametrize("flavour", ["11", "lean", "rtx"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda plan: b"", "is empty"),
        (lambda plan: plan[:20], "cut short"),
        (lambda plan: plan[:-1], "cut short"),
        (lambda plan: with_ultralytics_header(plan)[:-1], "cut short"),
        (lambda plan: b"version https://git-lfs", "not a TensorRT plan.*begins with b'version https"),
        (lambda plan: b"\xff\xff\xff\xff" + plan, "not a TensorRT plan"),
        (lambda plan: plan[:24] + b"\x09" + plan[25:], r"another version of TensorRT.*got 9\."),
    ],
)
def test_each_kind_of_bad_plan_gets_its_own_message(trt, tmp_path, flavour, damage, cause):
    path = tmp_path / "bad.plan"
    path.write_bytes(damage(trt.use(flavour).make_plan(DOUBLE, flavour=flavour)))
    with pytest.raises(eio.LoadError, match=rf'cannot load ".*bad\.plan": .*{cause}'):
        eio.load_engine(path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda plan: plan[:-5], "cut short"),
        (lambda plan: with_ultralytics_header(plan + b"\n"), "not of the size that its header gives"),
        (lambda plan: plan[:200].ljust(len(plan), b"\0"), "refuses the plan.*Serialization"),
        (lambda plan: plan, "driver is too old"),  # which is what TensorRT makes of the simulated one
    ],
)
def test_the_real_librarys_reasons_are_told_apart(sim, monkeypatch, damage, cause):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    plan = eio.build_engine(as_model(DOUBLE).SerializeToString(), max_shapes="x:4x3")
    with pytest.raises(eio.LoadError, match=cause):
        eio.load_engine(damage(plan))


def test_host_code_runs_only_on_request(load):
    with pytest.raises(eio.LoadError, match="allow_host_code=True"):
        load(DOUBLE, host_code=True)
    assert_equal(load(DOUBLE, host_code=True, loading={"allow_host_code": True}).run({"x": rows(1)})["y"], 2 * rows(1))


def compile_library(path, source):
    subprocess.run(["gcc", "-shared", "-fPIC", "-x", "c", "-o", path, "-"], input=source.encode(), check=True)
    return path


@pytest.mark.parametrize("flavour", ["11", "lean"])
def test_plugins_are_registered_once_and_before_the_plan_is_read(trt, load, tmp_path, flavour):
    trt.use(flavour)
    library = compile_library(tmp_path / "libscale.so", "void getCreators(void) {}")
    needs = [library.name, "standard"] if flavour == "11" else [library.name]
    with pytest.raises(eio.LoadError, match=r"needs a plugin.*plugins=.*libscale"):
        load(DOUBLE, plugins=needs)
    for _ in range(2):
        assert load(DOUBLE, plugins=needs, loading={"plugins": [library]}).inputs


def test_a_library_that_registers_itself_is_only_loaded(trt, load, tmp_path):
    source = (
        f'#include <stdio.h>\n__attribute__((constructor)) void f(void) {{ fclose(fopen("{tmp_path}/ran", "w")); }}'
    )
    load(DOUBLE, loading={"plugins": compile_library(tmp_path / "libold.so", source)})
    assert (tmp_path / "ran").exists() and "libold.so" not in trt.plugins


def test_a_plugin_library_that_does_not_load_is_named(load, tmp_path):
    with pytest.raises(eio.LoadError, match=r"plugin library .*libnone\.so.*No such file"):
        load(DOUBLE, loading={"plugins": [tmp_path / "libnone.so"]})


def test_a_gpu_that_is_not_there_is_an_error(load):
    with pytest.raises(eio.DeviceError, match="no GPU 99"):
        load(DOUBLE, loading={"device": 99})


@pytest.mark.parametrize(
    ("prefix", "cause"),
    [
        ([], "driver (libcuda) was not found"),
        (["-m", "tests.doubles", "--no-device", "--tensorrt", "lean"], "NO_DEVICE"),
    ],
    ids=["no driver, real lean runtime", "no device"],
)
def test_with_no_gpu_a_plan_is_refused_before_tensorrt_can_crash(tmp_path, pytestconfig, prefix, cause):
    (tmp_path / "m.plan").write_bytes(make_plan(DOUBLE))
    command = [sys.executable, *prefix, "-m", "engine_io", "inspect", tmp_path / "m.plan"]
    hidden = {"CUDA_VISIBLE_DEVICES": "", "PATH": "/usr/bin:/bin"}  # on a machine with a driver, it finds no device
    done = subprocess.run(command, cwd=pytestconfig.rootpath, env=hidden, capture_output=True, text=True)
    assert done.returncode == 2 and "m.plan" in done.stderr and "no usable GPU" in done.stderr
    assert cause in done.stderr or "NO_DEVICE" in done.stderr


def test_specs_hold_each_profiles_range_and_format(load):
    model = "g (float16[n, 3, 2, 2] x) => (float16[n, 3, 2, 2] y) { y = Identity(x) }"
    profiles = [{"x": [(n, 3, 2, 2) for n in bounds]} for bounds in ((1, 2, 4), (5, 8, 8))]
    engine = load(model, profiles, formats={"x": ["LINEAR", "HWC8"]}, scratch=1000)
    spec = engine.inputs["x"]
    assert (spec.dtype, spec.shape, spec.location) == (eio.DType.FP16, (-1, 3, 2, 2), eio.Location.GPU)
    assert spec.layouts == (eio.Layout.NCHW, eio.Layout.HWC8)
    assert spec.ranges == tuple(tuple(profile["x"]) for profile in profiles)
    assert (engine.details["profiles"], engine.details["scratch_bytes"]) == (2, 2000)


def test_inspect_shows_profiles_formats_and_device_memory(trt, tmp_path):
    model = "g (float16[n, 3, 2, 2] x) => (float16[n, 3, 2, 2] y) { y = Identity(x) }"
    profiles = [{"x": [(n, 3, 2, 2) for n in bounds]} for bounds in ((1, 2, 4), (5, 8, 77))]
    (tmp_path / "m.plan").write_bytes(trt.make_plan(model, profiles, formats={"y": "CHW2"}, scratch=111))
    shown = invoke("inspect", tmp_path / "m.plan")
    assert shown.status == 0 and all(fact in shown.out for fact in ("77", "CHW2", "222"))


def test_an_onnx_model_is_built_once_and_then_run(trt, tmp_path):
    path = save(DOUBLE, tmp_path / "m.onnx")
    for _ in range(2):
        with eio.load_engine(path, backend="tensorrt", max_shapes="x:4x3") as engine:
            assert_equal(engine.run({"x": rows(4)})["y"], 2 * rows(4))
            assert engine.backend == "tensorrt" and engine.inputs["x"].ranges == (((1, 3), (4, 3), (4, 3)),)
    assert len(trt.builds) == 1
