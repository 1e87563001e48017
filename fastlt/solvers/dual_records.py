"""What a checkpoint holds of a dual solve."""

from typing import Any

import numpy as np

from fastlt import __version__
from fastlt.backends.dual import DualProblems, DualState
from fastlt.solvers.checkpoints import Record, Stage


class Resumption:
    """The first ascent of a solve, which is nearly all of its work.

    The kind of state that wrote a snapshot goes on from it exactly. Any other, as in another release, takes only beta.
    """

    def __init__(self, stage: Stage, problems: DualProblems, backend: str, precision: Any) -> None:
        self._stage, found = stage, stage.found
        self._writer = f"{backend} {np.dtype(precision)} {__version__}"
        self._exact = bool(found) and found["writer"] == self._writer
        self.steps = found.get("steps", np.zeros(problems.count, np.int64)).copy()
        self.calls = int(found.get("calls", 0))
        # A start of zero spares the back end from computing a gradient that the snapshot replaces.
        start = np.zeros(len(problems.rows)) if self._exact else found.get("beta", problems.start)
        self.problems = problems._replace(start=start)

    def resume(self, state: DualState) -> None:
        if self._exact:
            state.resume(self._stage.found)

    def offer(self, state: DualState, steps: np.ndarray, calls: int) -> None:
        self._stage.offer(lambda: {**state.snapshot(), "writer": self._writer, "steps": steps.copy(), "calls": calls})


def solution_record(solution: Any) -> Record:
    """Without the gradient, and with beta sparse: a fit with many classes keeps hundreds of these."""
    support = np.flatnonzero(solution.beta)
    brief = solution._replace(beta=solution.beta[support], gradient=[], precision=np.dtype(solution.precision).name)
    return {**brief._asdict(), "support": support}


def solution_fields(record: Record, problems: DualProblems) -> dict[str, Any]:
    fields = {**record, "beta": np.zeros(len(problems.rows)), "precision": np.dtype(str(record["precision"])).type}
    fields["beta"][fields.pop("support")] = record["beta"]
    return fields
