import runpy

from tests.backends.tensorrt.models import DOUBLE


def test_the_sample_binds_pinned_inputs_and_device_outputs(trt, tmp_path, pytestconfig, capsys):
    (tmp_path / "m.plan").write_bytes(trt.make_plan(DOUBLE, [{"x": [(1, 3), (2, 3), (8, 3)]}]))
    runpy.run_path(str(pytestconfig.rootpath / "samples" / "run_engine.py"))["main"](str(tmp_path / "m.plan"))
    inputs, outputs, result = capsys.readouterr().out.splitlines()
    assert "where=CPU_PINNED" in inputs and "where=GPU" in outputs and result.endswith("[2. 2. 2. 2. 2. 2.]")
