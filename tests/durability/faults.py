"""Make the operating system fail the calls that our storage makes."""

import contextlib
import errno
import itertools
import logging
import logging.handlers
import os
import shutil
from unittest import mock

import trainhooks as th
from tests.durability.stamped import Stamped, files_below, resume_and_check
from trainhooks.storage import direct, local

CODES = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EACCES, errno.ESTALE)
_CALLS = (
    "open",
    "pwrite",
    "fsync",
    "close",
    "replace",
    "link",
    "unlink",
    "mkdir",
    "makedirs",
    "rmdir",
    "stat",
    "listdir",
)


@contextlib.contextmanager
def failing(fault):
    """``fault(call, path)`` gives an error code, or None to let the call through. A rename's path is its target."""

    def guarded(call, operation):
        def attempt(*arguments, **options):
            target = arguments[1] if call in ("replace", "link") else arguments[0]
            path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else target
            if not (code := fault(call, path)):
                return operation(*arguments, **options)
            if call == "close":
                operation(*arguments)
            raise OSError(code, os.strerror(code))

        return attempt

    class System:
        def __getattr__(self, name):
            return getattr(os, name)

    system = System()
    vars(system).update({call: guarded(call, getattr(os, call)) for call in _CALLS})
    # No test here outlives a power cut, so real syncs would only cost time.
    system.fsync = guarded("fsync", lambda descriptor: None)
    with (
        mock.patch.object(local, "os", system),
        mock.patch.object(direct, "os", system),
        mock.patch.object(local, "open", guarded("read", open), create=True),
    ):
        yield


def on(calls, part, code):
    """Fail each of ``calls`` on any path that contains ``part``."""
    return failing(lambda call, path: code if call in calls.split() and part in path else None)


def fail_everywhere(scratch, processor, codes, background, *, every=1, lasting=False):
    """Fail one call of a resume, a save under the same name and a save that prunes; then the next. Returns how many."""
    start, folder = scratch / "start", scratch / "faulty"
    Stamped(start, processor).live("new")
    for count in itertools.count():
        shutil.copytree(start, folder)
        hit = _fail_one(folder, processor, background, count * every, codes[count % len(codes)], lasting)
        shutil.rmtree(folder)
        if not hit:
            shutil.rmtree(start)
            return count


def _fail_one(folder, processor, background, number, code, lasting):
    calls, hits = itertools.count(), []

    def fault(call, path):
        if next(calls) == number or (lasting and hits):
            hits.append((call, path))
            return code

    job, problems = Stamped(folder, processor, background=background), []
    with failing(fault), _warnings() as warnings:
        try:
            job.live("again", "new")
        except th.StorageError as error:
            assert error.errno == code, hits
            problems.append(str(error))
    # The last word on an output that is behind follows a warning that gave the cause.
    said = [record.getMessage() for record in warnings if not record.getMessage().startswith("The run has ended")]
    assert said or not warnings, hits
    for problem in [*problems, *said]:
        assert str(folder) in problem and os.strerror(code) in problem, (hits, problem)
    if not lasting and not any(call == "unlink" for call, _ in hits):
        assert not [name for name in files_below(str(folder)) if name.endswith("-tmp")], hits
    with failing(lambda call, path: None):
        assert resume_and_check(folder, processor) >= max(job.reported, 1), hits
    assert not (folder / "damaged").exists(), hits
    return bool(hits)


@contextlib.contextmanager
def _warnings():
    handler, logger = logging.handlers.BufferingHandler(1000), logging.getLogger("trainhooks")
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
