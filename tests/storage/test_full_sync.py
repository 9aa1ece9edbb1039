"""Where the system has ``F_FULLFSYNC``, as macOS does, each sync reaches the drive."""

import errno
import os
import types

import pytest

from trainhooks import storage
from trainhooks.errors import StorageError
from trainhooks.storage import local


@pytest.fixture
def drive(monkeypatch):
    """``flushed`` has the inode of each file or folder, and ``error`` is how the call then fails."""
    drive = types.SimpleNamespace(F_FULLFSYNC=51, flushed=[], error=None)

    def control(descriptor, command):
        assert command == drive.F_FULLFSYNC
        drive.flushed.append(os.fstat(descriptor).st_ino)
        if drive.error:
            raise OSError(drive.error, os.strerror(drive.error))

    drive.fcntl = control
    monkeypatch.setattr(local, "fcntl", drive)
    return drive


def test_files_folders_and_the_journal_are_flushed(tmp_path, drive):
    storage.write_bytes(str(tmp_path / "file"), b"x")
    storage.sync(str(tmp_path))
    storage.extend(str(tmp_path / "journal"), b"x", 0, durable=False)
    storage.extend(str(tmp_path / "journal"), b"xy", 1, durable=True)

    assert drive.flushed == [path.stat().st_ino for path in (tmp_path / "file", tmp_path, tmp_path / "journal")]


def test_only_a_file_system_without_the_call_is_forgiven(tmp_path, drive):
    drive.error = errno.ENOTSUP
    storage.write_bytes(str(tmp_path / "file"), b"old")
    drive.error = errno.EIO
    with pytest.raises(StorageError, match="Input/output"):
        storage.write_bytes(str(tmp_path / "file"), b"new")

    assert (tmp_path / "file").read_bytes() == b"old"
