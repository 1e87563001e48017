import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastlt
from fastlt.cli import main
from fastlt.cli.arguments import MODELS
from tests.models import ESTIMATORS, sample_for

X, y = sample_for(fastlt.SVC(), n=90)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dump_svmlight_file(X[:60], y[:60], "train.txt", zero_based=False)
    dump_svmlight_file(X[60:], y[60:], "test.txt", zero_based=False)
    np.savez("quantities.npz", X=X, y=y / 2)
    np.savez("split.npz", X_train=X[:60], y_train=y[:60], X_test=X[60:], y_test=y[60:])


@pytest.fixture
def run(capsys):
    def as_json(command):
        assert main([*command.split(), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return as_json


@pytest.mark.parametrize(("train", "test"), [("train.txt", "test.txt"), ("split.npz", "split.npz")])
def test_train_and_predict_are_the_python_calls(run, capsys, train, test):
    expected = make_pipeline(StandardScaler(), fastlt.SVC(C=3, kernel="poly", coef0=1)).fit(X[:60], y[:60])
    facts = run(f"train {train} C=3 --scale standard kernel=poly coef0=1 -o model.npz --test {test}")
    assert facts["test_accuracy"] == expected.score(X[60:], y[60:]) == run(f"predict model.npz {test}")["accuracy"]
    assert facts["support_vectors"] == len(expected[-1].support_) == run("info model.npz")["support_vectors"]
    run(f"predict model.npz {test} --values scores -o scores.csv")
    np.testing.assert_array_equal(np.loadtxt("scores.csv", delimiter=","), expected.decision_function(X[60:]))
    assert main(["predict", "model.npz", test]) == 0
    assert capsys.readouterr().out.split() == list(map(str, expected.predict(X[60:])))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", sorted(ESTIMATORS.keys() - {"GaussianPosterior", "MajorityVote"}))
def test_every_model_that_needs_no_other(run, name):
    assert name in MODELS
    facts = run(f"train train.txt -m {name.lower()} --scale maxabs -o model.npz {'max_iter=2' * ('MLP' in name)}")
    assert facts["model"] == f"MaxAbsScaler + {name}"
    assert len(run("predict model.npz test.txt")["predictions"]) == 30


def test_settings_are_read_as_people_type_them(run):
    assert run("train train.txt C=inf probability=true class_weight={0:2} gamma=1e0 -o m")["parameters"] == {
        "C": "inf",
        "probability": True,
        "class_weight": {"0": 2},
        "gamma": 1.0,
    }
    assert np.sum(run("predict m test.txt --values probabilities")["probabilities"]) == pytest.approx(30)
    assert run("train train.txt -m svccv Cs=2 gammas=scale,0.1 -o m")["parameters"] == {
        "Cs": [2],
        "gammas": ["scale", 0.1],
    }


def test_the_index_base_of_training_holds_for_a_test_file_without_index_zero(run):
    dump_svmlight_file(X, y, "train.txt", zero_based=True)
    narrow = X * [0, 1, 1, 0]
    dump_svmlight_file(narrow, y, "test.txt", zero_based=True)
    expected = fastlt.SVC().fit(X, y)
    run("train train.txt -o model.npz")
    assert run("predict model.npz test.txt")["predictions"] == expected.predict(narrow).tolist()
    fastlt.save(expected, "python.npz")
    assert main(["predict", "python.npz", "test.txt"]) == 1
    assert run("predict python.npz test.txt --index-base 0")["predictions"] == expected.predict(narrow).tolist()
    assert run("predict python.npz train.txt")["predictions"] == expected.predict(X).tolist()


def test_a_wider_test_file(run):
    dump_svmlight_file(np.column_stack([X, y])[60:], y[60:], "wide.txt", zero_based=False)
    run("train train.txt -o model.npz")
    assert main(["predict", "model.npz", "wide.txt"]) == 1
    assert run("predict model.npz wide.txt --drop-unseen-features") == run("predict model.npz test.txt")
    assert run("train train.txt --features 5 --test wide.txt")["features"] == 5


def test_certify_is_the_python_call(run):
    expected = fastlt.certify(fastlt.SVC(C=2), X[:60], y[:60], fastlt.Holdout(0.4), 0.1, random_state=7)
    facts = run("certify split.npz C=2 --option fraction=0.4 --delta 0.1 --seed 7 -o certified.npz")
    assert facts["certificate"] == expected.to_dict() == run("info certified.npz")["certificate"]
    assert run("predict certified.npz split.npz")["predictions"] == expected.model.predict(X[60:]).tolist()
    frozen = fastlt.certify(FrozenEstimator(expected.model), X[60:], y[60:])
    assert run("certify split.npz --fitted certified.npz -o again.npz")["certificate"] == frozen.to_dict()
    assert run("predict again.npz split.npz")["accuracy"] == pytest.approx(1 - frozen.empirical_risk)


def test_a_model_is_not_certified_on_its_own_training_file(run, capsys):
    run("train train.txt --features 9 -o model.npz")
    assert run("certify test.txt --fitted model.npz")["certificate"]["n"] == 30
    assert main(["certify", "train.txt", "--fitted", "model.npz"]) == 1
    assert "was trained on train.txt" in capsys.readouterr().err


def test_text_labels_stay_one_field(run):
    np.savez("text.npz", X=X, y=np.array(["a,b", 'c"d', "é"])[y])
    run("train text.npz -o model.npz")
    run("predict model.npz text.npz -o out.csv")
    assert set(Path("out.csv").read_text("utf-8").splitlines()) == {'"a,b"', '"c""d"', "é"}


ERRORS = {
    "train absent.txt -o m": "absent.txt: No such file",
    "train train.txt": "pass -o FILE",
    "train train.txt -o ./train.txt": "is also an input",
    "train train.txt -o absent/m": "folder does not exist",
    "train train.txt -o .": "not a file that may be written",
    "train quantities.npz -o m": "use a regressor",
    "train train.txt c=1 -o m": "no parameter c. Did you mean C?",
    "train train.txt C=0,5 -o m": "'C' parameter",
    "train train.txt --features 2 -o m": "is not among the model's features, 1 to 2",
    "train train.txt --features 2000000000 --scale standard -o m": "GB",
    "predict train.txt test.txt": "not a file that fastlt saved",
    "predict split.npz test.txt": "Is it a data file?",
    "certify train.txt -m SVR": "--option loss_max=",
    "certify train.txt --method margin": "Only binary classification",
    "certify train.txt --delta 5": "delta must be",
    "certify train.txt C=2 --fitted m": "takes a model as it is",
}


@pytest.mark.parametrize("command", ERRORS)
def test_an_error_is_one_line_and_changes_no_file(capsys, command):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(command.split()) == 1
    out, err = capsys.readouterr()
    assert not out and err.startswith("fastlt: error: ") and err.count("\n") == 1 and ERRORS[command] in err
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


def test_bad_usage_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "train.txt", "model.npz"])
    assert capsys.readouterr().err.splitlines() == [
        "fastlt: error: argument NAME=VALUE: 'model.npz' is not of the form NAME=VALUE (see fastlt train --help)"
    ]


@pytest.mark.filterwarnings("default::sklearn.exceptions.ConvergenceWarning")
def test_a_warning_is_one_line_and_only_a_terminal_gets_progress(capsys, monkeypatch):
    assert main(["train", "split.npz", "max_iter=2"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("fastlt: warning: Solver terminated early")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["train", "split.npz", "-o", "m"]) == 0
    assert "SVC: 100%" in capsys.readouterr().err and not fastlt.load("m").verbose


def test_info_as_a_program():
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-m", "fastlt", "info", "--json"], capture_output=True, check=True, cwd=root)
    facts = json.loads(done.stdout)
    assert facts["vector_bits"] in (128, 256, 512) and facts["threads"] >= 1 and facts["gpu"]
    assert Path(facts["compile_cache"]).is_dir()
