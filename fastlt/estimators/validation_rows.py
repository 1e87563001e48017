"""The rows that early stopping sets aside. A warm start recognises them by content, so it never trains on them."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.model_selection import train_test_split

from fastlt.backends.interface import Matrix
from fastlt.backends.placement import to_host


def fingerprints(X: Matrix) -> np.ndarray:
    """A 64-bit hash of each row, the same for its dense and its sparse form."""
    multipliers = np.random.PCG64(0).random_raw(X.shape[1]) | np.uint64(1)

    def terms(values: np.ndarray, columns: Any) -> np.ndarray:
        bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # adding zero makes -0.0 and 0.0 alike
        return (bits ^ (bits >> np.uint64(32))) * multipliers[columns]

    blocks, step = [], max(1, 2**18 * X.shape[0] // max(1, X.size))
    for first in range(0, X.shape[0], step):
        block = to_host(X[first : first + step])
        if sparse.issparse(block):
            running = np.insert(np.cumsum(terms(block.data, block.indices)), 0, 0)
            blocks.append(np.diff(running[block.indptr]))
        else:
            blocks.append(terms(block, slice(None)).sum(axis=1))
    return np.concatenate(blocks)


def split_rows(
    X: Matrix, fraction: float, strata: Any, random: np.random.RandomState, earlier: dict[str, np.ndarray] | None
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """The training rows, the validation rows, and the record of the latter to pass as `earlier` next time."""
    n = X.shape[0]
    wanted, held = int(np.ceil(fraction * n)), np.arange(0)
    if wanted < 2:
        raise ValueError("The validation set is too small. Increase 'validation_fraction' or the size of your dataset.")
    if earlier is not None:
        held = earlier["rows"]
        if held.max() >= n or not np.array_equal(fingerprints(X[held]), earlier["fingerprints"]):
            held = np.intersect1d(fingerprints(X), earlier["fingerprints"], return_indices=True)[1]
    if earlier is None:
        training, held = train_test_split(np.arange(n), random_state=random, test_size=fraction, stratify=strata)
    else:
        others = random.permutation(np.setdiff1d(np.arange(n), held))
        extra = wanted - len(held) if len(held) < max(2, wanted / 2) else 0  # the rows are mostly new ones
        training, held = others[extra:], np.concatenate([held, others[:extra]])
        if not len(training):
            raise ValueError(
                "every row was an early-stopping validation row of the previous fit: none can be trained on"
            )
    return training, held, {"rows": held, "fingerprints": fingerprints(X[held])}
