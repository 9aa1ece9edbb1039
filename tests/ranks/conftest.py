"""A test marked ``ranks(n)`` runs on each of n processes, and passes if it passes on all.

One torchrun starts pytest again for all the selected tests of a size. ``ranks(n, after="test_x")`` gives the test,
as ``earlier``, the folder that ``test_x`` of the same file left on two ranks.
"""

import faulthandler
import fcntl
import json
import logging
import os
import re
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.ranks.launching import finish, start

# Set within the ranks: where they keep their runs and their outcomes.
ROOT = os.environ.get("RANK_TESTS_ROOT")
HANG_SECONDS = 120
# A launch runs hundreds of tests, each within HANG_SECONDS, and the first test to need it waits for them all.
LAUNCH_SECONDS = 1500


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(count, after=None): run on several processes under torchrun")


def pytest_itemcollected(item):
    if not ROOT and item.get_closest_marker("ranks"):
        item.add_marker(pytest.mark.timeout(2 * LAUNCH_SECONDS))


class Launches:
    def __init__(self, root, items):
        self.root, self.tests = root, {}
        # One launch runs all the tests of a size, whichever of them asks for it.
        self.needs_two_first = False
        for item in items:
            if marker := item.get_closest_marker("ranks"):
                self.tests.setdefault(marker.args[0], {})[item.nodeid] = None
                if after := marker.kwargs.get("after"):
                    self.needs_two_first = True
                    self.tests.setdefault(2, {})[f"{item.parent.nodeid}::{after}"] = None

    def launch(self, count):
        """Its status and output. Parallel workers share one launch, which the first to need it makes."""
        with open(self.root / f"launch-{count}.json", "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not file.seek(0, os.SEEK_END):
                arguments = ["-m", "pytest", "-qs", "--tb=short", "-p", "no:cacheprovider", *self.tests[count]]
                environment = {"RANK_TESTS_ROOT": str(self.root), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
                done = finish(start(count, *arguments, PYTEST_ADDOPTS="", **environment), LAUNCH_SECONDS)
                json.dump([done.returncode, done.stdout[-8000:]], file)
            file.seek(0)
            return json.load(file)

    def check(self, test, count):
        if self.needs_two_first and count != 2:
            self.launch(2)
        status, output = self.launch(count)
        paths = [self.root / f"outcomes-{rank}-of-{count}.json" for rank in range(count)]
        outcomes = [json.loads(path.read_text()).get(test) if path.exists() else None for path in paths]
        if any(outcomes):
            pytest.fail("\n".join(f"Rank {rank}: {text}" for rank, text in enumerate(outcomes) if text), pytrace=False)
        # The status also tells of an abort as the interpreter exits.
        if None in outcomes or status:
            pytest.fail(f"The launch ended with status {status}:\n{output}", pytrace=False)


@pytest.fixture(scope="session")
def launches(request, tmp_path_factory):
    if ROOT:
        return None
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if hasattr(request.config, "workerinput") else base) / "ranks"
    root.mkdir(exist_ok=True)
    return Launches(root, request.session.items)


@pytest.fixture(scope="session")
def process_group():
    if ROOT:
        dist.init_process_group("gloo", timeout=timedelta(seconds=HANG_SECONDS))
    yield
    if ROOT:
        dist.barrier()
        dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _on_ranks(launches, process_group, caplog):
    caplog.set_level(logging.INFO, "trainhooks")
    if ROOT:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
        dist.barrier()


@pytest.fixture
def folder(request):
    """The same new path on every rank."""
    return ROOT and Path(ROOT, re.sub(r"\W", "_", request.node.name))


@pytest.fixture
def earlier(request):
    return ROOT and Path(ROOT, request.node.get_closest_marker("ranks").kwargs["after"])


@pytest.fixture
def rank(process_group):
    return dist.get_rank() if ROOT else None


@pytest.fixture(params=[True, False], ids=["background", "foreground"])
def background(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if ROOT or not (marker := pyfuncitem.get_closest_marker("ranks")):
        return None
    pyfuncitem.funcargs["launches"].check(pyfuncitem.nodeid, *marker.args)
    return True


if ROOT:
    _outcomes = {}

    def pytest_runtest_logreport(report):
        if report.when == "call" or report.failed:
            _outcomes[report.nodeid] = "" if report.passed else report.longreprtext
            name = f"outcomes-{os.environ['RANK']}-of-{os.environ['WORLD_SIZE']}.json"
            Path(ROOT, name).write_text(json.dumps(_outcomes))

    def pytest_sessionfinish(session):
        # A failed test is in the outcomes, and must not have torchrun end the other ranks.
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED:
            session.exitstatus = 0
