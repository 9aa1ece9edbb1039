"""Run `trainhooks train` in a working folder that holds the user's own code."""

import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from trainhooks.cli.train import main

ROOT = Path(__file__).parents[2]
TINY = ["model._target_=mine.Net", "data._target_=mine.data", "loader.batch_size=4", "trainer.max_epochs=2"]


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """In this process: returns the exit status and what was printed."""
    shutil.copy(Path(__file__).with_name("own_code.py"), tmp_path / "mine.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level

    def run(*arguments, base=TINY):
        status = main([*base, *arguments])
        return status, "".join(capsys.readouterr())

    yield run
    root.handlers[:] = handlers
    root.setLevel(level)
    sys.modules.pop("mine", None)
    forget_accelerate()


def forget_accelerate():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def python(*arguments, cwd, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=500,
    )
