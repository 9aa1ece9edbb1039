"""A supervisor that a test has started, and what it and its job have left in their folder."""

import os
import sys
import time
from pathlib import Path

SCRIPTED = [sys.executable, str(Path(__file__).with_name("scripted.py"))]


def environment(folder, **more):
    path = os.pathsep.join((str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]))
    own = {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1", "TMPDIR": str(folder)}
    return {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "PATH": path, **own, **more}


class Launched:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    def read(self, name):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""

    @property
    def starts(self):
        return len(self.read("starts"))

    def wait_for(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.read("log")
            time.sleep(0.02)

    def signal_when_ready(self, number):
        self.wait_for((self.folder / "ready").exists)
        (self.folder / "ready").unlink()
        self.process.send_signal(number)

    def status(self):
        return self.process.wait(300)
