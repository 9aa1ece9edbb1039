"""What the suite would otherwise pay again and again: syncs to a disk, compiling, and collecting garbage."""

import gc
import os
import shutil
import sys
import tempfile

import pytest

MEMORY = "/dev/shm"
NEEDED_BYTES = 8 << 30
SHARED_LAUNCHES = ("tests/ranks/", "tests/stacks/zero/")
_OURS = pytest.StashKey[str]()


def _has_room():
    if not os.access(MEMORY, os.W_OK):
        return False
    mount = os.statvfs(MEMORY)
    return mount.f_bavail * mount.f_frsize > NEEDED_BYTES and not mount.f_flag & os.ST_NOEXEC


# For ``tempfile``'s ``dir``.
SCRATCH = MEMORY if _has_room() else None


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """``tmp_path`` is in memory, where a sync costs nothing. ``--basetemp`` puts it on a disk, and keeps it."""
    if not config.option.basetemp and "RANK_TESTS_ROOT" not in os.environ and SCRATCH:
        config.stash[_OURS] = config.option.basetemp = tempfile.mkdtemp(prefix="pytest-", dir=SCRATCH)


def pytest_unconfigure(config):
    if folder := config.stash.get(_OURS, None):
        shutil.rmtree(folder, ignore_errors=True)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """One worker takes all the tests that share a launch of ranks. A second would only wait for that launch."""
    from xdist.scheduler import LoadFileScheduling

    class ByLaunch(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return next(filter(nodeid.startswith, SHARED_LAUNCHES), None) or super()._split_scope(nodeid)

    return ByLaunch(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile the library anew."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, False
    gc.disable()
    try:
        return (yield)
    finally:
        sys.dont_write_bytecode = before
        gc.freeze()
        gc.enable()
