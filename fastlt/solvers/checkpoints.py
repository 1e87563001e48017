"""The progress of one fit, kept in a file so that the same fit can go on after being killed.

A fit is a sequence of stages, such as one solve for each batch of class pairs. It resumes by running again from the
top: a stage that finds its record returns it, or continues from it.
"""

import hashlib
import math
import os
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fastlt.backends.blocks.rows import BlockRows
from fastlt.files import atomic_write, remove_drafts

Record = dict[str, Any]  # of whatever NumPy stores without pickle

_FORMAT = 1
_HASHED_ENTRIES = 1 << 20


def _row_digests(block: Any) -> np.ndarray:
    """Row by row, so that it does not matter how a cluster has cut them up."""
    rows = block
    if sparse.issparse(block):
        entries = np.column_stack([block.indices.astype(np.float64), block.data])
        rows = np.split(entries.ravel(), 2 * block.indptr[1:-1].astype(np.int64))
    return np.frombuffer(b"".join(hashlib.sha256(row).digest()[:8] for row in rows), np.uint64)


def digest(value: Any) -> str:
    """Of numbers, text, arrays and containers of them. It is the same in every process, and copies no array whole."""
    total = hashlib.sha256()
    if isinstance(value, BlockRows):
        return digest((value.shape, value.map(lambda _: _row_digests)))
    if isinstance(value, np.random.RandomState):
        return digest(value.get_state())
    if isinstance(value, dict):
        return digest(sorted(digest(item) for item in value.items()))
    if sparse.issparse(value):
        return digest((value.shape, value.data, value.indices, value.indptr))
    if isinstance(value, tuple | list):
        total.update(" ".join(digest(part) for part in value).encode())
    elif getattr(value, "shape", ()):
        total.update(f"{value.dtype} {value.shape}".encode())
        height = max(1, _HASHED_ENTRIES // max(1, math.prod(value.shape[1:])))
        for first in range(0, value.shape[0], height):
            total.update(np.ascontiguousarray(value[np.arange(first, min(first + height, value.shape[0]))]).data)
    else:
        total.update(str(float(value) if isinstance(value, Real) else value).encode())
    return total.hexdigest()[:32]


class Stage:
    """`found` is what an earlier run recorded, if anything. Made without arguments, it records nothing."""

    def __init__(self, checkpoint: "Checkpoint | None" = None, key: str = "") -> None:
        self._checkpoint, self._key = checkpoint, key
        self.found: Record = checkpoint.records.get(key, {}) if checkpoint else {}

    def offer(self, record: Callable[[], Record]) -> None:
        """Write the progress so far, if it is time to."""
        if self._checkpoint and self._checkpoint.is_due():
            self.keep(record)

    def keep(self, record: Callable[[], Record]) -> None:
        """A result that goes into every later write."""
        if self._checkpoint:
            self._checkpoint.records[self._key] = record()
            if self._checkpoint.is_due():
                self._checkpoint.write()


class Checkpoint:
    """The file at `path`, rewritten every `interval` seconds. Made without arguments, it records nothing."""

    def __init__(self, path: Path | None = None, interval: float = math.inf) -> None:
        self._path, self._interval, self._due, self._stages = path, interval, time.monotonic() + interval, 0
        self.records = _read(path) if path and path.exists() else {}
        self.resumed = bool(self.records)

    def stage(self, *problem: Any) -> Stage:
        """The fit's next stage. It finds a record only if that was made in the same place, for the same problem."""
        if self._path is None:
            return Stage()
        self._stages += 1
        return Stage(self, digest((self._stages, problem)))

    def first_draw(self, drawn: np.ndarray) -> np.ndarray:
        """What the first run drew at random here, so that an unseeded fit can resume too."""
        stage = self.stage(drawn.shape)
        drawn = stage.found.get("drawn", drawn)
        stage.keep(lambda: {"drawn": drawn})
        return drawn

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def write(self) -> None:
        assert self._path
        arrays = {f"{key}.{name}": value for key, record in self.records.items() for name, value in record.items()}
        try:
            with atomic_write(self._path) as file:
                np.savez(file, fastlt_checkpoint=[self._path.stem, str(_FORMAT)], **arrays)
        except OSError as error:  # a full disk must not cost the work that the checkpoint was to protect
            warnings.warn(f"The fit goes on, but its checkpoint could not be written: {error}", stacklevel=2)
        self._due = time.monotonic() + self._interval


NO_CHECKPOINT = Checkpoint()


def _read(path: Path) -> dict[str, Record]:
    records: dict[str, Record] = {}
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            name, version = arrays["fastlt_checkpoint"]
            if name != path.stem or int(version) > _FORMAT:
                raise ValueError("it belongs to another fit, or to a later release of fastlt")
            for key, _, field in (entry.partition(".") for entry in arrays.files):
                if field:
                    records.setdefault(key, {})[field] = arrays[f"{key}.{field}"]
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot resume from {path}: {error}. Move or delete that file to start afresh") from error
    return records


@contextmanager
def checkpoint_in(folder: str | os.PathLike[str], interval: float, fit: Any) -> Iterator[Checkpoint]:
    """The checkpoint of the fit with this data and these settings. It is removed if the block ends without an error.

    The file is named after their digest, so fits can share a folder with each other and with any other files.
    """
    folder = Path(folder).expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"checkpoint must name a folder, but {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"the checkpoint folder {folder} is not writable")
    path = folder / f"fastlt-{digest(fit)}.npz"
    checkpoint = Checkpoint(path, interval)
    remove_drafts(path)
    yield checkpoint
    path.unlink(missing_ok=True)
