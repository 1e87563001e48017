"""The record that `certify` returns."""

import copy
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any, Literal, TypedDict

import numpy as np

_PREDICTORS = {
    "model": "this model",
    "vote": "this majority vote",
    "gibbs": "this Gibbs predictor (a fresh random draw for each prediction)",
}
_ALWAYS_ASSUMED = (
    "the rows are independent draws from one distribution, and new data comes from the same one",
    "each prediction depends on its own row alone",
    "no setting was tuned on these rows, and this is not the best of several certificates",
    "the model is not refitted or changed afterwards",
)


class Step(TypedDict):
    """One call in a proof: `getattr(fastlt.bounds, function)(**args) == value`."""

    function: str
    args: dict[str, float]
    value: float


def apply(function: Callable[..., float], **args: Any) -> Step:
    """Call a function of `fastlt.bounds` on scalars, and record the call."""
    args = {name: np.asarray(value).item() for name, value in args.items()}
    return {"function": function.__name__, "args": args, "value": function(**args)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Certificate:
    """With probability at least 1 - `delta` over the sample, the risk of `model` on new data is at most `risk_bound`.

    Attributes
    ----------
    risk_bound : float
        The value of the last of `steps`.
    model : estimator
        Fitted, and exactly the predictor that the bound is about.
    predictor : {"model", "vote", "gibbs"}
        A deterministic model, a majority vote, or a fresh random draw for each prediction.
    loss : {"0-1", "squared"}
    method, theorem : str
    delta : float
    delta_parts : dict
        What delta was spent on. The parts sum to at most `delta`.
    n : int
        The rows in the bound's sample.
    empirical_risk : float
        The mean loss of `model` on those rows.
    steps : tuple of dict
        The calls to `fastlt.bounds` that recompute the bound, each with its `function`, `args` and `value`.
    evidence : str
        What was measured, in words.
    assumptions : tuple of str
        What the proof needs and the library cannot check.
    training_rows, sample_rows : ndarray of int
        The positions in X of the rows that `model` was fitted on, in the order in which it saw them, and of the n rows.
    """

    risk_bound: float = field(init=False)
    model: Any
    predictor: Literal["model", "vote", "gibbs"] = "model"
    loss: Literal["0-1", "squared"] = "0-1"
    method: str
    theorem: str
    delta: float
    delta_parts: dict[str, float]
    n: int
    empirical_risk: float
    steps: tuple[Step, ...] = field(repr=False)
    evidence: str = field(repr=False)
    assumptions: tuple[str, ...] = field(default=(), repr=False)
    training_rows: np.ndarray = field(repr=False)
    sample_rows: np.ndarray = field(repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "risk_bound", self.steps[-1]["value"])
        object.__setattr__(self, "assumptions", tuple(dict.fromkeys((*_ALWAYS_ASSUMED, *self.assumptions))))

    def to_dict(self) -> dict[str, Any]:
        """Return everything but the model and the row positions, as values that `json.dumps` accepts."""
        bulky = ("model", "training_rows", "sample_rows")
        record = {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.name not in bulky}
        return copy.deepcopy(record | {"steps": list(self.steps), "assumptions": list(self.assumptions)})

    def __str__(self) -> str:
        confidence = Context(prec=400).subtract(Decimal(1), Decimal(repr(self.delta)))
        bound = Context(prec=4, rounding=ROUND_CEILING).create_decimal(self.risk_bound)
        trivial = self.steps[-1]["args"].get("loss_max", 1.0)
        quantity = "error rate" if self.loss == "0-1" else f"mean squared error (each capped at {trivial:g})"
        paragraphs = [
            f"With probability at least {confidence}, the {quantity} of {_PREDICTORS[self.predictor]} on new data is "
            f"at most {bound}." + (" This bound is vacuous." if self.risk_bound >= trivial else ""),
            f"Method: {self.method}, by {self.theorem}. {self.evidence}",
            f"Delta is {self.delta:g}: "
            + ", ".join(f"{share:.3g} for {purpose}" for purpose, share in self.delta_parts.items())
            + ".",
            "It assumes, and cannot check, that " + "; that ".join(self.assumptions) + ".",
        ]
        return "\n".join(textwrap.fill(paragraph, 100) for paragraph in paragraphs)
