"""What the network solvers ask of a back end.

Parameters cross this boundary as one flat NumPy vector: layer after layer, each a row-major matrix of shape
(fan_in + 1, fan_out) whose last row is the bias. Inside, a back end lays them out as it likes.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastlt.formulas.optimisers import MOMENTS, Optimiser
from fastlt.formulas.posteriors import Posterior, posterior_slots


class Network(NamedTuple):
    """The shape of a dense network. Names are those of `formulas.layers`."""

    sizes: tuple[int, ...]  # features, each hidden layer's units, outputs
    activation: str
    parameter: float  # of the activation
    loss: str

    @property
    def n_parameters(self) -> int:
        return sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(self.sizes))

    def split(self, flat: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Views of a flat vector: each layer's weights, and each layer's biases."""
        layers, start = [], 0
        for fan_in, fan_out in pairwise(self.sizes):
            layers.append(flat[start : start + (fan_in + 1) * fan_out].reshape(fan_in + 1, fan_out))
            start += layers[-1].size
        return [layer[:-1] for layer in layers], [layer[-1] for layer in layers]


def flatten(coefs: Sequence[np.ndarray], intercepts: Sequence[np.ndarray], dtype: Any) -> np.ndarray:
    """The inverse of `Network.split`."""
    return np.concatenate(
        [np.ravel(part) for layer in zip(coefs, intercepts, strict=True) for part in layer], dtype=dtype
    )


class Examples(NamedTuple):
    """Validated training data. X's dtype, float32 or float64, is the precision of everything else."""

    X: Any  # (n, features): dense, CSR, or an array on the back end's device
    targets: np.ndarray  # (n, outputs); for "log_loss" (n, 1), the number of each row's class
    weights: np.ndarray | None = None  # (n,)


class Rule(NamedTuple):
    """How a step changes the parameters.

    A batch's objective is (sum of weight * loss over its rows + alpha / 2 * sum of squared non-bias parameters) / W,
    where W is the sum of its rows' weights. If W is 0, so are the objective and its gradient.

    With a `posterior`, the loss is "log_loss", `cut_off` at its ceiling, and a step is `update_posterior`. Its slopes
    are the `objective_terms` at the batch's mean loss / ceiling, and at the KL that the step before summed (0 at
    first). `dropout` is then the posterior's, hidden units are not masked, and there is no alpha or average.
    """

    optimiser: Optimiser
    alpha: float = 0.0
    average: bool = False  # keep the slot "average", a `running_mean` of the weights after each step
    dropout: float = 0.0  # of hidden units, by `formulas.noise.dropout_factor`
    seed: int = 0  # of that noise, below 2**32
    posterior: Posterior | None = None

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the vectors that make up the state of training. All start at zero."""
        if self.posterior is not None:
            return posterior_slots(self.posterior.kind, self.optimiser.name)
        moments = (f"moment_{index}" for index in range(MOMENTS[self.optimiser.name]))
        return ("weights", *moments, *(["average"] if self.average else []))


class Steps(NamedTuple):
    """A stretch of steps. Step i trains on the rows order[i * batch_size : (i + 1) * batch_size]."""

    order: np.ndarray  # int64; it need not hold every row, and may repeat some
    batch_size: int
    rates: np.ndarray  # float64, one a step, for `formulas.optimisers.update`
    average_shares: np.ndarray  # float64, one a step; unused unless the rule averages
    visits: int  # rows trained on before: order[j] is visit (visits + j) mod 2**32
    lam: float = 1.0  # of a posterior's "lambda" objective


class Loss(NamedTuple):
    """The two terms of an objective. For a posterior: the cut-off loss, and the KL after the step, not divided by W."""

    data: float
    penalty: float


class Distribution(NamedTuple):
    """Independent parameters, each 0 with probability `dropout` and otherwise N(mean, std^2). Vectors are flat."""

    mean: np.ndarray
    std: np.ndarray
    dropout: float = 0.0


class Training(Protocol):
    """The data, parameters and optimiser state of one fit, for use in a `with` block."""

    def __enter__(self) -> "Training": ...

    def __exit__(self, *_: object) -> None: ...

    def read(self, slot: str) -> np.ndarray:
        """A copy of one of the rule's slots, as a flat vector."""

    def write(self, slot: str, flat: np.ndarray) -> None: ...

    def run(self, steps: Steps) -> Loss:
        """Take the steps. Returns the mean of the batches' objectives, each before its step, weighted by its length.

        It may stop early once that is not finite, and must answer Ctrl-C within a second.
        """

    def loss_and_gradient(self) -> tuple[Loss, np.ndarray]:
        """The objective of all rows as one batch, and its flat gradient. Only for rules without dropout."""


class NetworkBackend(Protocol):
    def hold(self, X: Any) -> Any:
        """X in the form and place that `predict` reads fastest, for rows that will be used many times."""

    def start_training(self, network: Network, examples: Examples, rule: Rule) -> Training: ...

    def predict(
        self, network: Network, coefs: Sequence[np.ndarray], intercepts: Sequence[np.ndarray], X: Any, output: str
    ) -> np.ndarray:
        """The last layer's scores, of shape (n, outputs) in X's dtype, passed through `output`.

        That is "identity", "logistic", "exp", "softmax", or "argmax" for the number of the first largest score in
        each row, as int64 of shape (n,).
        """

    def draw_classes(self, network: Network, distribution: Distribution, X: Any, keys: np.ndarray) -> np.ndarray:
        """For each uint64 key and each row, the class that an independent draw of the network predicts.

        The result is int64 of shape (keys, n), with -1 where a score is not finite. Certificates rest on it: use
        `draw_unit` and `is_parameter_kept` of `formulas.posteriors`, with the key's high word first and the row's
        number in all of X. Callers keep n and the number of parameters below 2**31.
        """
