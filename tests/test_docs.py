"""Every Python example in the README and the docs runs, and every link between them holds."""

import re
from pathlib import Path

import pytest

import jaxsvm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    names = {"__name__": "example"}
    # skl2onnx may not import with the newest scikit-learn, so its example comes last.
    for example in sorted(examples(page), key=lambda example: "skl2onnx" in example):
        if "skl2onnx" in example:
            pytest.importorskip("skl2onnx", exc_type=ImportError)
        exec(compile(example, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_api_reference_lists_every_public_name():
    listed = re.findall(r"^::: jaxsvm\.(\w+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert set(jaxsvm.__all__) <= set(listed)
