from contextlib import ExitStack

import pytest

import engine_io as eio


@pytest.fixture
def load(trt):
    """`load(model, profiles, loading={...}, **make_plan's options)` gives an engine that is closed after the test."""
    with ExitStack() as engines:

        def load(model, profiles=None, loading=None, **options):
            return engines.enter_context(eio.load_engine(trt.make_plan(model, profiles, **options), **loading or {}))

        yield load


@pytest.fixture(autouse=True)
def plan_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_IO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "plans"
