import io
import json
import zipfile

import numpy as np
import pytest
import sklearn.svm
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import fastlt
from fastlt.io import archive
from tests.saving.cases import CASES, X, answers_of, y

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class SVC(fastlt.SVC):
    pass


UNSTORABLE = {
    r"SVC\.kernel cannot be saved: it is a function": lambda: fastlt.SVC(kernel=lambda A, B: A @ B.T).fit(X, y),
    r"steps\[0\]\[1\] cannot be saved.*sklearn's PCA": lambda: make_pipeline(PCA(), fastlt.SVC()).fit(X, y),
    "Save its best_estimator_": lambda: GridSearchCV(fastlt.SVC(), {"C": [1]}, cv=2).fit(X, y),
    r"Certificate\.model cannot be saved": lambda: fastlt.certify(sklearn.svm.SVC(), X, y),
    "does not hold .*SVC": SVC,
    "would not load.*'C' parameter": lambda: fastlt.SVC().fit(X, y).set_params(C=-1),
    "takes an estimator or a certificate": lambda: "model.npz",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


@pytest.mark.parametrize("message", UNSTORABLE)
def test_what_cannot_be_stored_is_refused_before_writing(path, message):
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match=message):
        fastlt.save(UNSTORABLE[message](), path)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_a_full_disk_leaves_the_old_file_whole(path, monkeypatch):
    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(np.lib.format, "write_array", fail)
    with pytest.raises(OSError, match="No space"):
        fastlt.save(CASES["SVR"](), path)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_a_cut_or_a_flipped_bit_never_gives_another_model(path):
    model = CASES["SVR"]()
    fastlt.save(model, path)
    whole, expected = path.read_bytes(), model.predict(X)
    for place in range(0, len(whole), 23):
        path.write_bytes(whole[:place])
        with pytest.raises(ValueError, match="damaged, cut short"):
            fastlt.load(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        try:
            loaded = fastlt.load(path)
        except ValueError as error:
            assert str(path) in str(error)
        else:  # ZIP has fields that nothing reads
            np.testing.assert_array_equal(loaded.predict(X), expected)


def test_foreign_files(path):
    with pytest.raises(FileNotFoundError):
        fastlt.load(path)
    np.savez(path, X=X)
    with pytest.raises(ValueError, match="not a model or certificate that fastlt saved"):
        fastlt.load(path)


class Edited:
    """Saves a case, and writes it again after the `with` block has changed its manifest or arrays."""

    def __init__(self, name, path):
        manifest, arrays = archive.encoded(CASES[name]())
        self.manifest, self.arrays, self.path = json.loads(json.dumps(manifest)), arrays, path

    def node(self, route):
        """The node that holds the last part of the route, and that part."""
        *steps, last = route.split(".")
        node = self.manifest["content"]
        for step in steps:
            node = node[int(step)] if step.isdigit() else node[step]
        return node, int(last) if last.isdigit() else last

    def change(self, route, new):
        node, key = self.node(route)
        if callable(new):
            self.arrays.append(new(self.arrays[node[key]["array"]]))
            new = {"array": len(self.arrays) - 1}
        node[key] = new

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with zipfile.ZipFile(self.path, "w") as members:
            members.writestr("manifest.json", json.dumps(self.manifest))
            for number, array in enumerate(self.arrays):
                np.save(buffer := io.BytesIO(), array)
                members.writestr(f"{number}.npy", buffer.getvalue())


EXPANSION, SPARSE = "state.expansion.state", "parameters.estimator.state.expansion.state.vectors"
# message: case, route, the new node or a function of the old array
EDITS = {
    "not one of the format's kinds": ("SVR", "kind", "collections.OrderedDict"),
    "has no field 'predict'": ("SVR", "state.predict", 1),
    "unexpected keyword argument 'colour'": ("SVR", "parameters.colour", 1),
    "may not name a folder": ("SVR", "parameters.checkpoint", "folder"),
    "no known type": ("SVR", "state.gamma", {"code": 1}),
    "Object arrays cannot be loaded": ("SVR", "state.intercept_", lambda a: a.astype(object)),
    "intercept_ must be finite": ("SVR", "state.intercept_", lambda a: a * np.nan),
    "n_features_in_ columns": ("SVR", f"{EXPANSION}.vectors", lambda a: a[:, :2]),
    "coefficients must be an array": ("SVR", f"{EXPANSION}.coefficients", lambda a: a[:, 1:]),
    "vectors must be an array of floats": ("SVR", f"{EXPANSION}.vectors", lambda a: a.astype(np.float16)),
    "precision must be": ("SVR", f"{EXPANSION}.precision", "int8"),
    "kernel must be one of": ("SVR", f"{EXPANSION}.kernel.parameters.name", "gauss"),
    "must add up": ("SVC", f"{EXPANSION}.group_sizes", lambda a: a + 1),
    "group_sizes has an entry out of range": ("SVC", f"{EXPANSION}.group_sizes", np.negative),
    "3 outputs, not 1": ("SVC", "state.classes_", lambda a: a[:2]),
    "not a valid sparse matrix": ("FrozenEstimator", f"{SPARSE}.csr.1", lambda a: a + 4),
    "coef_ must be an array": ("LinearSVC", "state.coef_", lambda a: a[1:]),
    "coefs_ must be an array": ("MLPRegressor", "state.coefs_.1", lambda a: a[1:]),
    "'activation' parameter": ("MLPRegressor", "parameters.activation", "step"),
    "a value for each weight": ("MLPRegressor", "state.optimiser.dict.4.1.dict.0.1", lambda a: a[1:]),
    "coef_stds_ must be an array": ("StochasticMLPClassifier", "state.coef_stds_.0", lambda a: a[1:]),
    "weights_ must be an array": ("MajorityVote", "state.weights_", lambda a: a[1:]),
    "mean_ must have an entry for each": ("Pipeline", "parameters.steps.0.tuple.1.state.mean_", lambda a: a[:1]),
    "not the value of the proof's last step": ("Certificate", "state.risk_bound", 0.0),
}


@pytest.mark.parametrize("message", EDITS)
def test_an_inconsistent_file_is_refused(path, message):
    name, route, new = EDITS[message]
    with Edited(name, path) as file:
        file.change(route, new)
    with pytest.raises(ValueError, match=f"is damaged.*{message}"):
        fastlt.load(path)


def test_a_newer_file_asks_for_an_upgrade(path):
    with Edited("SVR", path) as file:
        file.manifest |= {"version": archive.FORMAT_VERSION + 1, "written_by": "99.0"}
    with pytest.raises(ValueError, match=r"from fastlt 99\.0.*upgrade"):
        fastlt.load(path)


def test_an_older_file_is_migrated_and_gains_new_parameters(path, monkeypatch):
    def rename(manifest, arrays):
        state = manifest["content"]["state"]
        state["intercept_"] = state.pop("bias")
        return arrays

    with Edited("SVR", path) as file:
        content = file.manifest["content"]
        content["state"]["bias"] = content["state"].pop("intercept_")
        del content["parameters"]["intercept_scaling"]
    monkeypatch.setitem(archive.MIGRATIONS, archive.FORMAT_VERSION, rename)
    monkeypatch.setattr(archive, "FORMAT_VERSION", archive.FORMAT_VERSION + 1)
    model = fastlt.load(path)
    assert model.intercept_scaling == 1
    np.testing.assert_equal(answers_of(model), answers_of(CASES["SVR"]()))


def test_a_file_from_a_big_endian_machine(path):
    with Edited("SVC", path) as file:
        file.arrays = [array.astype(array.dtype.newbyteorder(">")) for array in file.arrays]
    np.testing.assert_equal(answers_of(fastlt.load(path)), answers_of(CASES["SVC"]()))


def test_paths_of_caches_and_checkpoints_stay_behind(path):
    model = make_pipeline(fastlt.SVC(checkpoint=path.parent / "progress"), memory=str(path.parent / "cache"))
    fastlt.save(model.fit(X, y), path)
    loaded = fastlt.load(path)
    assert (loaded.memory, loaded[0].checkpoint, loaded[0].resumed_) == (None, None, False)
