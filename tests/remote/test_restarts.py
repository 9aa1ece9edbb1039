"""A job that ``trainhooks launch`` restarts does not take its folder back from a job that has replaced it."""

import json
import threading

import pytest

from tests.training import Job, names
from trainhooks.launch import reports
from trainhooks.storage import lease
from trainhooks.storage.lock import TakenOverError


@pytest.fixture
def restart(tmp_path, monkeypatch):
    monkeypatch.setenv(reports.VARIABLE, str(path := reports.path_for(str(tmp_path), 1)))
    monkeypatch.setattr(lease, "_WATCH_SECONDS", 0.05)
    return reports.Inbox(path)


def leave_lease(server, url, supervisor):
    fields = {"token": "0" * 32, "owner": "a job elsewhere", "supervisor": supervisor}
    server.put(f"{url}/{lease.LEASE_NAME}", json.dumps(fields).encode())


def test_a_restart_gives_way_to_a_holder_that_renews_and_tells_its_supervisor(url, server, restart):
    done = threading.Event()

    def renew():
        while not done.wait(0.1):
            leave_lease(server, url, None)

    leave_lease(server, url, None)
    (successor := threading.Thread(target=renew)).start()
    try:
        with pytest.raises(TakenOverError, match="a job elsewhere"):
            Job(url).train(1)
    finally:
        done.set()
        successor.join()
    assert server.keys(url) == [lease.LEASE_NAME]
    assert restart.collect()[1][-1].ending == "superseded"


@pytest.mark.parametrize("is_its_own", [True, False])
def test_a_restart_takes_over_from_its_own_last_start_and_from_the_dead(url, server, restart, monkeypatch, is_its_own):
    monkeypatch.setattr(lease, "_OVERDUE_SECONDS", 1000 if is_its_own else 0.5)
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 1000)
    leave_lease(server, url, reports.supervisor() if is_its_own else "another")
    Job(url).train(1)
    assert names(url) == ["epoch_1"]
