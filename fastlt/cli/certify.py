"""`fastlt certify`."""

import time
from argparse import Namespace
from dataclasses import replace
from typing import Any

from sklearn.base import is_regressor
from sklearn.frozen import FrozenEstimator

import fastlt
from fastlt.cli.arguments import METHODS
from fastlt.cli.models import (
    describe,
    facts_on_test_rows,
    new_model,
    saved_model,
    shows_progress,
    silenced,
    with_settings,
)
from fastlt.cli.report import Report, check_output, report
from fastlt.cli.rows import notes_on, require_unseen, rows_for_fitted, training_rows
from fastlt.io import archive


def run(arguments: Namespace) -> Report:
    check_output(arguments.output, arguments.data, arguments.test)
    if arguments.fitted is None:
        # Compression fits hundreds of times, and a bar for each would bury the result.
        model = new_model(arguments, verbose=shows_progress() and arguments.method != "compression")
        method = _method(arguments, model)
        data, test, base = training_rows(arguments, model)
        notes = notes_on(data, base)
    else:
        if arguments.settings or arguments.model or arguments.scale or arguments.test or arguments.features:
            raise ValueError(
                "--fitted takes a model as it is, so no parameters, --model, --scale, --features or --test"
            )
        model, notes = saved_model(arguments.fitted)
        method = _method(arguments, model)
        data, test, model = rows_for_fitted(arguments, model, notes), None, FrozenEstimator(model)
        require_unseen(data, notes)
    start = time.perf_counter()
    certificate = fastlt.certify(model, data.X, data.y, method, arguments.delta, arguments.seed)
    facts = describe(certificate.model) | {"rows": data.X.shape[0], "seconds": time.perf_counter() - start}
    if data.is_text and arguments.fitted is None and arguments.features is None:
        assumption = "the file's range of indices is that of all such data"
        certificate = replace(certificate, assumptions=(*certificate.assumptions, assumption))
    if arguments.output is not None:
        silenced(certificate.model)
        archive.write(certificate, arguments.output, notes)
        facts["saved_to"] = arguments.output
    if certificate.loss == "0-1" and certificate.method == "holdout":
        facts["held_out_accuracy"] = 1 - certificate.empirical_risk
    facts |= facts_on_test_rows(certificate.model, test)
    return report(facts, "", str(certificate), certificate=certificate.to_dict())


def _method(arguments: Namespace, model: Any) -> Any:
    options = dict(arguments.option)
    name = "holdout" if arguments.method == "auto" and options else arguments.method
    if name in ("auto", "holdout") and is_regressor(model) and "loss_max" not in options:
        raise ValueError("a regressor needs --option loss_max=NUMBER: a squared error above it counts as that much")
    return name if name == "auto" else with_settings(getattr(fastlt, METHODS[name]), options)
