"""Saved models and certificates. docs/saving.md describes the format."""

import os
from typing import Any

from fastlt.io import archive

__all__ = ["load", "save"]


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write an estimator, a pipeline or a `Certificate` to `path`, an .npz file that holds no pickle.

    Anything that cannot be stored, such as a callable kernel, raises `ValueError` before the file is touched. A save
    that fails later leaves the old file whole.
    """
    archive.write(model, path)


def load(path: str | os.PathLike[str]) -> Any:
    """Return what `save` wrote, in this or any earlier release. No code from the file is ever run.

    A damaged, foreign or newer file raises `ValueError`.
    """
    return archive.read(path).content
