"""Saving, comparing and reporting benchmark results. The races here time stand-ins, and no time is asserted."""

import json
import shutil
import subprocess
import sys

import pytest

from benchmarks import report, results


def saved(path, ratios, cpu="some processor"):
    common = {
        "topic": "svm",
        "best_peer": "a|b",
        "throughput": "2.5e+06 rows/s",
        "quality": None,
        "commit": "abc",
        "date": "2027-01-05",
    }
    entries = {
        name: common | {"ratio": ratio, "seconds": {"a|b": ratio / 100, "fastlt": 0.01}}
        for name, ratio in ratios.items()
    }
    machine = {"cpu": cpu, "threads": 2, "vector_bits": 256, "versions": {"numba": "1"}}
    path.write_text(json.dumps({"format": results.FORMAT, "machine": machine, "results": entries}))
    return str(path)


def test_only_a_clear_fall_is_a_regression(tmp_path, capsys):
    earlier = saved(tmp_path / "earlier", {"fit[a]": 10, "fit[b]": 10, "gone": 1})
    assert report.main(["compare", earlier, saved(tmp_path / "noisy", {"fit[a]": 8, "new": 0.1})]) == 0
    assert report.main(["compare", earlier, saved(tmp_path / "slower", {"fit[a]": 20, "fit[b]": 6})]) == 1
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "REGRESSION" in line] == ["fit[b]"]


def test_pieces_merge_into_the_page_and_leave_its_text_alone(tmp_path):
    pytest.importorskip("matplotlib")
    page = tmp_path / "page.md"
    page.write_text(f"before\n{report.START}\nold\n{report.END}\nafter\n")
    pieces = (
        saved(tmp_path / "1", {"fit[a]": 1, "fit[b]": 8}),
        saved(tmp_path / "2", {"fit[a]": 2, "x_against_y": 0.5, "fit[fastlt]": 1}),
    )
    assert report.main(["report", *pieces, "--page", str(page)]) == 0
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "old" not in text
    assert "| [`fit`](#fit) | 2 | 4.0x | 2.0x | `a` |\n\n" in text
    assert r"| `b` | 10 ms | a\|b | 80 ms | 8.0x | 2.5M rows/s |" in text
    assert ">fit<" in page.with_suffix(".svg").read_text("utf-8")
    with pytest.raises(ValueError, match="different machines"):
        results.read(pieces[0], saved(tmp_path / "3", {}, cpu="another"))


RACES = """
def test_equal(race):
    race(int, {"peer": int}, work=1, unit="calls")

def test_unequal(race):
    race(int, {"peer": int}, work=1, unit="calls")
    assert False
"""


def test_a_run_adds_what_passed_to_its_file_and_compares_it(tmp_path):
    shutil.copy(results.ROOT / "benchmarks" / "conftest.py", tmp_path)
    (tmp_path / "test_races.py").write_text(RACES)
    path = tmp_path / "results.json"
    run = results.Run(path, None)
    for name in ("kept", "unequal", "equal"):
        run.record("test_races", name, {"ratio": 1e9})
    command = [sys.executable, "-m", "pytest", tmp_path, f"--save={path}", f"--compare={path}"]
    done = subprocess.run(command, cwd=results.ROOT, capture_output=True, text=True)
    assert "1 of 1 ratios regressed" in done.stdout, done.stdout + done.stderr
    kept, equal = results.read(path)["results"].items()
    assert (kept[0], equal[0], equal[1]["commit"], equal[1]["best_peer"]) == ("kept", "equal", results.commit(), "peer")
