"""From arguments to an estimator, and from an estimator to facts about it."""

import inspect
import sys
from argparse import Namespace
from difflib import get_close_matches
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline, make_pipeline

import fastlt
from fastlt.cli.arguments import SCALERS
from fastlt.cli.rows import scores
from fastlt.estimators.sample import last_step, thawed
from fastlt.io import archive
from fastlt.io.data import Data


def with_settings(maker: Any, settings: dict[str, Any], **defaults: Any) -> Any:
    """maker(**settings), with those of `defaults` that it takes."""
    known = inspect.signature(maker).parameters
    for name in settings.keys() - known.keys():
        guesses = [other for other in known if other.lower() == name.lower()] or get_close_matches(name, known, 1)
        advice = f"Did you mean {guesses[0]}?" if guesses else f"It has {', '.join(known)}."
        raise ValueError(f"{maker.__name__} has no parameter {name}. {advice}")
    return maker(**{name: value for name, value in defaults.items() if name in known} | settings)


def new_model(arguments: Namespace, **defaults: Any) -> Any:
    model = with_settings(getattr(fastlt, arguments.model or "SVC"), dict(arguments.settings), **defaults)
    model._validate_params()  # before a long read
    if arguments.scale is None:
        return model
    from sklearn import preprocessing

    return make_pipeline(getattr(preprocessing, SCALERS[arguments.scale])(), model)


def shows_progress() -> bool:
    return sys.stderr.isatty()


def silenced(model: Any) -> Any:
    """So that what is saved does not depend on whether a terminal watched the training."""
    if "verbose" in vars(last_step(model)):
        last_step(model).verbose = False
    return model


def saved_model(path: str) -> tuple[Any, dict[str, Any]]:
    """The model in a file, even inside a certificate, and the file's notes."""
    saved = archive.read(path)
    model = saved.content if hasattr(saved.content, "predict") else getattr(saved.content, "model", None)
    if model is None:
        raise ValueError(f"{path} holds a {type(saved.content).__name__}, which does not predict")
    return model, saved.notes


def describe(model: Any) -> dict[str, Any]:
    model = thawed(model)
    final = thawed(last_step(model))
    steps = [step for _, step in model.steps] if isinstance(model, Pipeline) else [model]
    defaults = inspect.signature(type(final)).parameters
    given = {name: getattr(final, name) for name in defaults if name not in ("verbose", "random_state")}
    facts: dict[str, Any] = {
        "model": " + ".join(type(thawed(step)).__name__ for step in steps),
        "parameters": {name: value for name, value in given.items() if not _same(value, defaults[name].default)},
    }
    if hasattr(final, "best_params_"):
        facts["best_parameters"] = final.best_params_
    if hasattr(model, "n_features_in_"):
        facts["features"] = int(model.n_features_in_)
    for name, attribute in (("classes", "classes_"), ("support_vectors", "support_")):
        if hasattr(final, attribute):
            facts[name] = len(getattr(final, attribute))
    return facts


def _same(value: Any, default: Any) -> bool:
    return not isinstance(value, np.ndarray) and value == default


def facts_on_test_rows(model: Any, test: Data | None) -> dict[str, Any]:
    if test is None:
        return {}
    facts = {"rows": test.X.shape[0], **scores(model, test, model.predict(test.X))}
    return {f"test_{name}": value for name, value in facts.items()}
