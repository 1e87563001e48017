"""Writing a file so that a reader, or a crash, finds the old contents or the new and nothing between."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def _draft_name(target: Path, tag: str) -> str:
    return f".{target.name[:48]}.{tag}.tmp"  # cut to stay within the file system's limit of 255 bytes


def remove_drafts(target: Path) -> None:
    """What `atomic_write` left behind in a process that was killed."""
    for draft in target.parent.glob(_draft_name(target, "[0-9a-f]" * 12)):
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` when the block ends, and is removed if the block raises.

    A symbolic link is followed and stays a link. A file that is replaced keeps its permissions, and a
    new one gets those of the umask. Anything but a writable regular file is refused before the block runs.
    """
    target = Path(os.path.realpath(path))
    replaces = target.exists()
    if replaces and not target.is_file():
        raise OSError(f"cannot write {os.fspath(path)!r}: it exists and is not a regular file")
    if replaces and not os.access(target, os.W_OK):
        raise PermissionError(f"cannot write {os.fspath(path)!r}: the file is read-only")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {os.fspath(path)!r}: its folder does not exist")
    draft = target.with_name(_draft_name(target, secrets.token_hex(6)))
    try:
        with draft.open("xb") as file:
            if replaces:
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
