"""The docs' code runs, its assertions hold, and their links lead somewhere."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_in(page):
    return "\n".join(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


MARKS = {"extending": pytest.mark.thorough}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=MARKS.get(page.stem, pytest.mark.slow))
        for page in PAGES
        if code_in(page)
    ],
)
def test_the_code_on_a_page_runs(page):
    Path("page.py").write_text(code_in(page), encoding="utf-8")
    assert runpy.run_path("page.py", run_name="__main__")["hd"].__name__ == "hdline"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    targets = re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text(encoding="utf-8"))
    targets = [target for target in targets if not target.startswith("https:")]
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_price_of_adaptivity(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example"])
    script = str(ROOT / "examples/price_of_adaptivity.py")
    finals = runpy.run_path(script, run_name="__main__")["finals"]
    assert sorted(finals, key=finals.get) == ["free-form", "cosine", "AdaGrad-Norm", "constant"]
    assert Path("price_of_adaptivity.png").exists()
