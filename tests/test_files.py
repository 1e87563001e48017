import os

import pytest

from fastlt.files import atomic_write


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "model.npz"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_links_and_permissions_survive(tmp_path):
    path, link, plain, fresh = (tmp_path / name for name in ("file", "link", "plain", "é" * 120))
    path.write_bytes(b"old")
    path.chmod(0o600)
    link.symlink_to(path)
    plain.write_bytes(b"")
    for target in (link, fresh):
        with atomic_write(target) as file:
            file.write(b"new")
    assert link.is_symlink()
    assert path.read_bytes() == fresh.read_bytes() == b"new"
    assert path.stat().st_mode & 0o777 == 0o600
    assert fresh.stat().st_mode == plain.stat().st_mode


def test_only_regular_files_in_real_folders_are_written(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, cause in [(tmp_path, "regular"), (tmp_path / "pipe", "regular"), (tmp_path / "a/b", "folder")]:
        with pytest.raises(OSError, match=cause), atomic_write(path):
            pass
    assert (tmp_path / "pipe").is_fifo()
