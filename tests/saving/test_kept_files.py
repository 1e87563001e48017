"""Files that earlier releases wrote open whole, and what is written today is what its version number promises."""

import json
import zipfile

import numpy as np
import pytest

import fastlt
from fastlt.io import archive
from fastlt.io.kinds import KINDS
from tests.saving.cases import CASES, FILES, answers_of

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
KEPT = sorted(path for path in FILES.glob("*/*.npz") if path.stem != "answers")
NEWEST = FILES / str(archive.FORMAT_VERSION)


def kept_manifest(path):
    with zipfile.ZipFile(path) as members:
        return json.loads(members.read(archive.MANIFEST))


def outline(node, route=""):
    """Every name in the tree: kinds, their parameters and fields, and the keys of dicts within those."""
    if isinstance(node, list):
        return {name for item in node for name in outline(item, route)}
    if not isinstance(node, dict):
        return set()
    if "kind" in node:
        route, children = node["kind"], [*node["parameters"].items(), *node["state"].items()]
    elif "dict" in node:
        children = node["dict"]
    else:
        return outline(list(node.values()), route)
    return {route}.union(*({f"{route}.{key}"} | outline(child, f"{route}.{key}") for key, child in children))


@pytest.mark.parametrize("path", KEPT, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_kept_file_gives_the_answers_it_gave(path, tmp_path):
    fastlt.save(fastlt.load(path), tmp_path / "again.npz")
    with np.load(path.with_name("answers.npz")) as kept:
        expected = {key.partition(".")[2]: kept[key] for key in kept if key.startswith(f"{path.stem}.")}
    for source in (path, tmp_path / "again.npz"):
        answers = answers_of(fastlt.load(source))
        assert expected.keys() <= answers.keys() and bool(expected) != path.stem.startswith("unfitted")
        for method, values in expected.items():
            if values.dtype.kind == "f":  # another processor rounds otherwise
                np.testing.assert_allclose(answers[method], values, rtol=1e-4, atol=1e-4, strict=True)
            else:
                np.testing.assert_array_equal(answers[method], values)


@pytest.mark.parametrize("name", CASES)
def test_what_is_stored_changes_only_with_the_version(name):
    today, kept = archive.encoded(CASES[name]())[0], kept_manifest(NEWEST / f"{name}.npz")
    assert not outline(today["content"]) ^ outline(kept["content"]), "see 'Changing the format' in docs/saving.md"


def test_every_version_has_files_and_a_migration_and_every_kind_a_file():
    versions = list(range(1, archive.FORMAT_VERSION + 1))
    assert sorted({kept_manifest(path)["version"] for path in KEPT}) == versions
    assert sorted(archive.MIGRATIONS) == versions[:-1]
    assert KINDS.keys() <= outline([kept_manifest(path)["content"] for path in KEPT if path.parent == NEWEST])
