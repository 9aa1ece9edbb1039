"""Every test starts from the same surroundings, whatever shell, scheduler or terminal started the suite."""

import gc
import logging
import multiprocessing
import os
import re
import signal
import time

import pytest

pytest_plugins = ["tests.speed"]

# These tell the code under test that it is one rank of a job, or change what it prints or computes.
INHERITED = re.compile(
    r"(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
    r"|(SLURM|SUBMITIT|TORCHELASTIC|PET|OMPI|PMIX?|MPI|MV2|LSB|JSM|ACCELERATE|FSDP|PL|HYDRA|OC|TRAINHOOKS)_.*"
    r"|TORCH_(FORCE_.*|LOGS|DISTRIBUTED_DEBUG)|MKL_NUM_THREADS"
    r"|(NO|FORCE)_COLOR|COLORTERM|TERM|TTY_.*|COLUMNS|LINES"
    r"|PYTHON(BREAKPOINT|DEVMODE|INSPECT|IOENCODING|OPTIMIZE|SAFEPATH|UNBUFFERED|WARNINGS)"
)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


# Last, so that pytest has read the width and colours of the terminal for its own report.
@pytest.hookimpl(trylast=True)
def pytest_configure():
    # The rank tests start pytest again under torchrun, which sets these variables on purpose.
    if "RANK_TESTS_ROOT" not in os.environ:
        reset_environment()
        reset_signals()
        make_hypothesis_repeatable()


def reset_environment():
    for name in list(filter(INHERITED.fullmatch, os.environ)):
        del os.environ[name]
    os.environ.update(OMP_NUM_THREADS="1", TZ="UTC")
    time.tzset()
    os.umask(0o022)


def reset_signals():
    """A shell starts a background job with SIGINT ignored, and every child process inherits that.

    SIGHUP stays as it is, so that the suite still survives under nohup.
    """
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (*STOP_SIGNALS, signal.SIGCHLD):
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def make_hypothesis_repeatable():
    """The same examples on every run, and no verdict that depends on how busy the machine is."""
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.load_profile("repeatable")


def pytest_make_parametrize_id(val, argname):
    """File contents stay out of test ids: they may hold a timestamp, and parallel workers must agree on the ids."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True)
def _no_earlier_loader_workers():
    """A run warns of workers that started before it, and those of an earlier test may still await collection."""
    if multiprocessing.active_children():
        gc.collect()
    for child in multiprocessing.active_children():
        child.terminate()
        child.join()


@pytest.fixture(autouse=True)
def _log_levels_put_back():
    """A command that runs in this process sets them, which would change what a later test's ``caplog`` holds."""
    levels = {logger: logger.level for logger in (logging.getLogger(), logging.getLogger("trainhooks"))}
    yield
    for logger, level in levels.items():
        logger.setLevel(level)


@pytest.fixture(autouse=True)
def _no_heartbeat(monkeypatch):
    """Many tests count or fail the calls to storage, and the journal's own thread would add some at any moment.

    Jobs that a test starts as processes keep their heartbeat.
    """
    from trainhooks.journal.writer import JournalWriter

    monkeypatch.setattr(JournalWriter, "_keep_beating", lambda writer: None)
