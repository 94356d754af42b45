import threading
from contextlib import ExitStack

import pytest

import engine_io as eio
from engine_io.serve import Server
from tests.llm.conftest import folders, load, stepper  # noqa: F401
from tests.serve.client import Client, save_model


@pytest.fixture
def serve(tmp_path):
    """Serves a loaded model, or ONNX text, as "m" until the test ends."""
    with ExitStack() as stack:

        def serve(model, name="m", **options):
            if isinstance(model, str):
                model = stack.enter_context(eio.load_engine(save_model(tmp_path / "m.onnx", model), threads=1))
            server = stack.enter_context(Server(model, name, **{"port": 0, "drain": 10} | options))
            client = Client(server.port)
            client.server = server
            return client

        yield serve


class Gate:
    """While it is shut, every run of every engine waits."""

    def __init__(self):
        self.opened, self.feeds = threading.Event(), []


@pytest.fixture
def gate(serve, monkeypatch):
    gate, run = Gate(), eio.Engine.run

    def held(engine, feed, *arguments, **keywords):
        gate.feeds.append(feed)
        assert gate.opened.wait(60)
        return run(engine, feed, *arguments, **keywords)

    monkeypatch.setattr(eio.Engine, "run", held)
    yield gate
    gate.opened.set()
