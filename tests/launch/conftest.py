import contextlib
import subprocess
import sys

import psutil
import pytest

from tests.launch.launching import Launched, environment


@pytest.fixture
def launch(tmp_path):
    """Starts ``trainhooks launch`` in ``tmp_path``, whose ``bin`` comes first on the PATH."""
    started = []

    def start(*arguments, before=(), **variables):
        command = [*before, sys.executable, "-m", "trainhooks", "launch", *map(str, arguments)]
        with open(tmp_path / "log", "w") as log:
            started.append(subprocess.Popen(command, cwd=tmp_path, env=environment(tmp_path, **variables), stderr=log))
        return Launched(started[-1], tmp_path)

    yield start
    for process in started:
        if process.poll() is None:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            process.wait()
