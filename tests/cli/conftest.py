from pathlib import Path

import pytest

from tests.runtime.models import INCREMENT, SUBTRACT, model


@pytest.fixture
def onnx_file(tmp_path, monkeypatch):
    """Moves to an empty folder but for increment.onnx and subtract.onnx, and gives what writes more models there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "160")

    def write(name, text):
        Path(name).write_bytes(model(text).SerializeToString())
        return name

    write("increment.onnx", INCREMENT)
    write("subtract.onnx", SUBTRACT)
    return write
