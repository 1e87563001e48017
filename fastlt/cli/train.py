"""`fastlt train`."""

import time
from argparse import Namespace

from fastlt.cli.models import describe, facts_on_test_rows, new_model, shows_progress, silenced
from fastlt.cli.report import Report, check_output, report
from fastlt.cli.rows import notes_on, training_rows
from fastlt.io import archive


def run(arguments: Namespace) -> Report:
    check_output(arguments.output, arguments.data, arguments.test)
    model = new_model(arguments, random_state=arguments.seed, verbose=shows_progress())
    data, test, base = training_rows(arguments, model)
    if arguments.output is None and test is None:
        raise ValueError("nothing would come of this: pass -o FILE to save the model, or --test DATA to score it")
    start = time.perf_counter()
    model.fit(data.X, data.y)
    facts = describe(model) | {"rows": data.X.shape[0], "seconds": time.perf_counter() - start}
    if arguments.output is not None:
        archive.write(silenced(model), arguments.output, notes_on(data, base))
        facts["saved_to"] = arguments.output
    return report(facts | facts_on_test_rows(model, test))
