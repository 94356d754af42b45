import pytest

import engine_io as eio
from tests.runtime.models import model


def pytest_generate_tests(metafunc):
    if "load" in metafunc.fixturenames:
        metafunc.parametrize("load", ["onnxruntime", "tensorrt"], indirect=True)


@pytest.fixture
def load(request, trt):
    """Loads ONNX text on each backend in turn. `plan` holds what only a TensorRT build is told."""
    engines = []

    def load(text, plan=None, opset=21, **options):
        proto = model(text, opset)
        data = trt.make_plan(proto, **plan or {}) if request.param == "tensorrt" else proto.SerializeToString()
        engines.append(eio.load_engine(data, **options))
        assert engines[-1].backend == request.param
        return engines[-1]

    yield load
    while engines:
        engines.pop().close()
