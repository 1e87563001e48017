"""The examples, and the Python code in the manual, run as they are written."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import fastlt

ROOT = Path(__file__).parents[1]
# script: a number that it prints, and the range that it must be in
EXAMPLES = {
    "certify_and_save": (r"is at most ([\d.]+\d)", 0.02, 0.15),
    "demo": (r"test accuracy +([\d.]+)", 0.97, 1),
    "kernel_spectrum": (r"new rows: ([\d.]+)", 0.9, 1),
    "plots": (r"Wrote plots.png, (\d+) kB", 20, 2000),
    "stochastic_network": (r"a rate of ([\d.]+\d)", 0, 0.15),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])
    monkeypatch.setenv("MPLBACKEND", "agg")


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(path, capsys):
    if path.stem == "plots":
        pytest.importorskip("matplotlib")
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as end:
        assert not end.code
    pattern, low, high = EXAMPLES[path.stem]
    assert low <= float(re.search(pattern, capsys.readouterr().out)[1]) <= high


@pytest.mark.parametrize("page", ["README.md", "docs/saving.md", "docs/svm.md"])
def test_python_blocks_of_a_page_run_in_turn(page):
    """A block that cannot run everywhere, such as one for a GPU, is marked `python no-run`."""
    names = {}
    for block in re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S):
        exec(compile(block, page, "exec"), names)
    assert "model" in names


def test_editors_see_every_public_name():
    assert sorted(re.findall(r"import (\w+) as \1", Path(fastlt.__file__).read_text("utf-8"))) == fastlt.__all__


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    names = [*fastlt.__all__, *fastlt.nn.__all__, *fastlt.plot.__all__]
    assert not [name for name in names if not re.search(rf"`(\w+\.)*{name}\b", page)]
