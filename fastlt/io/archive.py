"""The container: a ZIP file of `manifest.json` and numbered .npy arrays, and its versions."""

import json
import os
import zipfile
import zlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

import fastlt
from fastlt.files import atomic_write
from fastlt.io.values import Encoder, decode
from fastlt.limits import require_memory

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
Arrays = Callable[[int], np.ndarray]

# MIGRATIONS[v] rewrites a manifest of version v, in place, as one of version v + 1, and returns its arrays.
MIGRATIONS: dict[int, Callable[[dict[str, Any], Arrays], Arrays]] = {}

# What ZIP, JSON, NumPy and the decoder raise on contents that are not what they should be.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError),
)


class Saved(NamedTuple):
    content: Any
    notes: dict[str, Any]  # of the command line
    version: int
    written_by: str


def encoded(content: Any, notes: dict[str, Any] | None = None) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The manifest and the arrays, once it is certain that `read` would accept them."""
    encoder = Encoder()
    tree = encoder.encode(content, type(content).__name__)
    if not isinstance(tree, dict) or "kind" not in tree:
        raise ValueError(f"save takes an estimator or a certificate, and then a path; got {type(content).__name__}")
    try:
        decode(tree, encoder.arrays.__getitem__)
    except _DAMAGE as error:
        raise ValueError(f"This {type(content).__name__} cannot be saved, as it would not load: {error}") from error
    manifest = {"format": "fastlt", "version": FORMAT_VERSION, "written_by": fastlt.__version__}
    return manifest | {"notes": notes or {}, "content": tree}, encoder.arrays


def write(content: Any, path: str | os.PathLike[str], notes: dict[str, Any] | None = None) -> None:
    manifest, arrays = encoded(content, notes)
    text = json.dumps(manifest, allow_nan=False)
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as members:
        members.writestr(zipfile.ZipInfo(MANIFEST), text)
        for number, array in enumerate(arrays):
            with members.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read(path: str | os.PathLike[str]) -> Saved:
    name = os.fspath(path)
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as members:
                return _read_members(members, name)
        except _Unreadable as error:
            raise ValueError(*error.args) from None
        except _DAMAGE as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{name} is damaged, cut short, or not a file that fastlt saved: {cause}") from error


class _Unreadable(Exception):
    """The file may well be whole, but it is not for this release."""


def _read_members(members: zipfile.ZipFile, name: str) -> Saved:
    require_memory(sum(member.file_size for member in members.infolist()), f"Loading {name}", "")
    manifest = json.loads(members.read(MANIFEST)) if MANIFEST in members.namelist() else {}
    if manifest.get("format") != "fastlt":
        raise _Unreadable(f"{name} is not a model or certificate that fastlt saved. Is it a data file?")
    version, written_by = manifest["version"], manifest["written_by"]
    if version > FORMAT_VERSION:
        raise _Unreadable(
            f"{name} has format version {version}, from fastlt {written_by}. This is fastlt {fastlt.__version__}, "
            f"which reads versions up to {FORMAT_VERSION}: upgrade it."
        )
    arrays: Arrays = cache(partial(_read_array, members))
    for older in range(version, FORMAT_VERSION):
        arrays = MIGRATIONS[older](manifest, arrays)
    return Saved(decode(manifest["content"], arrays), dict(manifest["notes"]), version, written_by)


def _read_array(members: zipfile.ZipFile, number: int) -> np.ndarray:
    with members.open(f"{number}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # only reaching the end tests the checksum
            raise ValueError(f"array {number} is longer than its header says")
    return array
