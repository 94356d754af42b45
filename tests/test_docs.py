"""The manual's examples run, its links lead somewhere, and it names the whole API."""

import re
from pathlib import Path

import onnx
import pytest

import engine_io as eio
from engine_io import limits
from tests.runtime.models import INCREMENT, model

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, trt):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENGINE_IO_CACHE", str(tmp_path / "cache"))
    onnx.save(model(INCREMENT), "model.onnx")
    Path("model.plan").write_bytes(trt.make_plan(model(INCREMENT)))
    namespace = {"__name__": "example"}
    try:
        for example in examples(page):
            exec(compile(example, page.name, "exec"), namespace)
    finally:
        namespace.clear()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_public_name_exists_and_is_in_the_reference():
    reference = "".join((ROOT / "docs" / page).read_text("utf-8") for page in ("api.md", "limits.md"))
    assert [name for name in eio.__all__ if not (getattr(eio, name) and re.search(rf"`{name}\b", reference))] == []


def test_every_limit_is_in_the_manual():
    page = (ROOT / "docs" / "limits.md").read_text("utf-8")
    assert [name for name in vars(limits) if name.isupper() and f"`{name}`" not in page] == []
