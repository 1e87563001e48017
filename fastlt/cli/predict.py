"""`fastlt predict`."""

import csv
import io
import sys
import warnings
from argparse import Namespace
from typing import Any

from scipy import sparse

from fastlt.cli.models import saved_model
from fastlt.cli.report import Report, check_output, report
from fastlt.cli.rows import rows_for_fitted, scores
from fastlt.files import atomic_write

_METHODS = {"predictions": "predict", "scores": "decision_function", "probabilities": "predict_proba"}


def run(arguments: Namespace) -> Report:
    check_output(arguments.output, arguments.data, arguments.saved)
    model, notes = saved_model(arguments.saved)
    if not hasattr(model, _METHODS[arguments.values]):
        advice = " An SVC needs probability=true in training." if arguments.values == "probabilities" else ""
        raise ValueError(f"this model gives no {arguments.values}.{advice}")
    data = rows_for_fitted(arguments, model, notes)
    warnings.filterwarnings("ignore", "X does not have valid feature names")  # no data file has any
    values = getattr(model, _METHODS[arguments.values])(data.X)
    values = values.toarray() if sparse.issparse(values) else values
    facts: dict[str, Any] = {"rows": data.X.shape[0]}
    if arguments.values == "predictions":
        facts |= scores(model, data, values)
    elif hasattr(model, "classes_"):
        facts["classes"] = model.classes_.tolist()
    if arguments.output is None and arguments.json:
        return report(facts | {arguments.values: values})

    lines = io.StringIO()
    csv.writer(lines, lineterminator="\n").writerows(values.reshape(len(values), -1).tolist())
    if arguments.output is None:
        print(report(facts).text, end="", file=sys.stderr)
        return Report(facts, lines.getvalue())
    with atomic_write(arguments.output) as file:
        file.write(lines.getvalue().encode())
    return report(facts | {"saved_to": arguments.output})
