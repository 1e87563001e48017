"""Data files: LIBSVM text, compressed or not, and .npz."""

import bz2
import gzip
import lzma
import os
import zipfile
import zlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fastlt.inputs import as_matrix

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BROKEN_FILE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Data:
    """Rows and their targets. From LIBSVM text, column j of X is index j of the file until `with_columns` is called."""

    source: str
    X: Any
    y: np.ndarray | None
    lines: np.ndarray | None = field(default=None, repr=False)  # of text: each row's line in the file

    @property
    def is_text(self) -> bool:
        return self.lines is not None

    @property
    def uses_index_zero(self) -> bool:
        return self.is_text and not self.X.indices.all()

    def with_columns(self, base: int, width: int, drop_others: bool = False) -> "Data":
        """With the indices from `base` on as `width` columns. Those that text never mentions are zero."""
        if self.lines is None:
            if self.X.shape[1] != width:
                raise ValueError(f"{self.source} has {self.X.shape[1]} features, but the model has {width}")
            return self
        X = self.X
        outside = (X.indices < base) | (X.indices >= base + width)
        if not drop_others and (stray := outside & (X.data != 0)).any():
            entry = stray.argmax()
            raise ValueError(
                f"{self.source}, line {self.lines[_row_of(X, entry)]}: index {X.indices[entry]} is not among the "
                f"model's features, {base} to {base + width - 1}. Train with --index-base and --features to cover it, "
                "or pass --drop-unseen-features."
            )
        parts = X.data, X.indices - base, X.indptr
        if outside.any():
            parts = X.data[~outside], parts[1][~outside], np.append(0, np.cumsum(~outside))[X.indptr]
        return replace(self, X=sparse.csr_array(parts, shape=(X.shape[0], width)))


def read_data(path: str | os.PathLike[str]) -> dict[str, Data]:
    """The file's rows as {"": ...}, or as {"train": ..., "test": ...} if it is an .npz that is split."""
    name, suffix = os.fspath(path), Path(path).suffix.lower()
    try:
        if suffix == ".npz":
            with open(path, "rb") as file:
                return _read_npz(file, name)
        # Only a comment may hold anything but ASCII, so its encoding does not matter.
        with _OPENERS.get(suffix, open)(path, "rt", encoding="utf-8-sig", errors="replace") as text:
            return {"": _read_libsvm(text, name)}
    except _BROKEN_FILE as error:
        if getattr(error, "errno", None):  # the system's complaint, such as a missing file
            raise
        raise ValueError(f"{name} is damaged, cut short, or not what its ending says: {error}") from error


class _Lines:
    """Feeds scikit-learn's reader, and keeps the line numbers that its errors lack."""

    def __init__(self, text: Iterable[str]) -> None:
        self._text, self.numbers, self.current = text, array("q"), ""

    def read(self) -> bytes:
        """The reader knows an open file by this method, but only iterates."""
        return b"\n".join(self)

    def __iter__(self) -> Iterator[bytes]:
        for number, line in enumerate(self._text, 1):
            if current := line.partition("#")[0].strip():
                self.numbers.append(number)
                self.current = current
                yield current.encode()


def _read_libsvm(text: Iterable[str], name: str) -> Data:
    from sklearn.datasets import load_svmlight_file

    lines = _Lines(text)
    try:
        X, y = load_svmlight_file(lines, zero_based=True)
    except (ValueError, OverflowError) as error:
        if not lines.numbers:
            raise
        raise ValueError(f"{name}, line {lines.numbers[-1]}: {_complaint(lines.current)}") from error
    X, numbers = sparse.csr_array(X), np.array(lines.numbers)
    if not len(y):
        raise ValueError(f"{name} has no rows")
    faulty = [*np.flatnonzero(~np.isfinite(y))[:1], *_row_of(X, np.flatnonzero(~np.isfinite(X.data))[:1])]
    if faulty:
        raise ValueError(f"{name}, line {numbers[min(faulty)]}: a value is NaN or infinite")
    is_whole = (y == np.round(y)).all() and abs(y).max() < 2**53
    return Data(name, X, y.astype(np.int64) if is_whole else y, numbers)


def _complaint(line: str) -> str:
    """Why scikit-learn's reader refused this line."""
    form = "Each line of LIBSVM text is `label index:value index:value ...`"
    label, *entries = line.split()
    if not _is_number(label):
        return f"the label {label[:40]!r} is not a number. {form}, with any number as the label if it is unknown"
    previous = -1
    for entry in entries[1:] if entries and entries[0].startswith("qid:") else entries:
        index, _, value = entry.partition(":")
        if not (index.isdecimal() and _is_number(value)):
            return f"{entry[:40]!r} is not an index and a number. {form}"
        if len(index) > 10 or int(index) >= 2**31:
            return f"index {index[:40]} is above the limit of {2**31 - 1}"
        if int(index) <= previous:
            return f"index {index} follows {previous}, but indices must increase along a line"
        previous = int(index)
    return f"cannot read {line[:40]!r}. {form}"


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _row_of(X: Any, entry: Any) -> Any:
    return np.searchsorted(X.indptr, entry, side="right") - 1


def _read_npz(file: Any, name: str) -> dict[str, Data]:
    with np.lib.npyio.NpzFile(file) as archive:
        keys = {key.lower(): key for key in archive}

        def get(key: str) -> Any:
            if key in keys:
                return archive[keys[key]]
            pieces = [keys.get(f"{key}_{piece}") for piece in ("data", "indices", "indptr", "shape")]
            if not all(pieces):
                return None
            *arrays, shape = (archive[str(piece)] for piece in pieces)
            return sparse.csr_array(tuple(arrays), shape=tuple(shape))

        parts = {}
        try:
            for part, ending in (("", ""), ("train", "_train"), ("test", "_test")):
                if (X := get(f"x{ending}")) is not None:
                    X, y = as_matrix(X, f"X{ending}"), get(f"y{ending}")
                    if y is not None and y.shape[:1] != X.shape[:1]:
                        raise ValueError(f"X{ending} has {X.shape[0]} rows, but y{ending} has shape {y.shape}")
                    parts[part] = Data(name, X, y[:, 0] if y is not None and y.shape[1:] == (1,) else y)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    if "manifest.json" in keys:
        raise ValueError(f"{name} is a saved model, not data")
    if not parts or {"", "train"} <= parts.keys():
        raise ValueError(
            f"{name} must hold either X and y, or X_train, y_train, X_test and y_test; it has {list(keys.values())}"
        )
    return parts
