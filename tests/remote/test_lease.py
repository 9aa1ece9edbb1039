"""One writer on S3: the newer launch takes over, and the older changes nothing more."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import trainhooks as th
from tests.ranks.launching import torchrun
from tests.training import Job, assert_same, names
from trainhooks import storage
from trainhooks.storage import lease, s3_client
from trainhooks.storage.lock import FolderInUseError, TakenOverError

CHANGES = ("put_object", "copy_object", "complete_multipart_upload", "delete_object")

# Stops itself after it has checked its lease, as the request that replaces the file is about to leave.
FROZEN = """
import os, signal, sys
from trainhooks import storage
from trainhooks.storage.s3_client import Client

def send(self, method, send=Client.send, **arguments):
    if method == "put_object" and arguments["Key"].endswith("result"):
        os.kill(os.getpid(), signal.SIGSTOP)
    return send(self, method, **arguments)

with storage.locked(sys.argv[1]):
    storage.write_bytes(sys.argv[1] + "/result", b"first")
    Client.send = send
    storage.write_bytes(sys.argv[1] + "/result", b"stale")
"""


def elsewhere(url):
    """The same folder, under a spelling that this process takes for another job's."""
    return url.replace("s3://", "s3a://")


def objects(server, url):
    """But for claims, which the next start drops."""
    return {key: server.get(f"{url}/{key}") for key in server.keys(url) if not key.endswith("-claim")}


def hooks():
    return [th.CheckpointHook(keep_last=1, max_failed_saves=5)]


def test_a_stopped_process_is_taken_over_at_once_and_its_last_request_fails(url, server):
    with subprocess.Popen([sys.executable, "-c", FROZEN, url], stderr=subprocess.PIPE, text=True) as older:
        try:
            assert os.WIFSTOPPED(os.waitpid(older.pid, os.WUNTRACED)[1])
            assert storage.is_locked(url)
            with storage.locked(url):
                storage.write_bytes(f"{url}/result", b"newer")
                older.send_signal(signal.SIGCONT)
                assert f"taken over by a newer job: process {os.getpid()}" in older.communicate(timeout=60)[1]
                storage.write_bytes(f"{url}/more", b"its lease is untouched")
        finally:
            older.kill()
    assert server.get(f"{url}/result") == b"newer"
    assert server.keys(url) == ["more", "result"]


@pytest.mark.parametrize(
    ("method", "name", "epochs"),
    [
        ("complete_multipart_upload", "epoch_2.pth", 2),
        # The newer job clears the files away and saves nothing, so no condition on the manifest could fail.
        ("complete_multipart_upload", "epoch_2.json", 1),
        ("copy_object", "pytorch_model.bin", 3),
        ("delete_object", "epoch_1.json", 2),
    ],
)
def test_a_job_frozen_between_its_check_and_its_request_changes_nothing(url, server, monkeypatch, method, name, epochs):
    send, left = s3_client.Client.send, []

    def freeze(self, called, **arguments):
        if called == method and arguments["Key"].endswith(name) and older.run.progress.epoch == 2:
            monkeypatch.setattr(s3_client.Client, "send", send)
            with ThreadPoolExecutor(1) as pool:
                newer = pool.submit(Job(elsewhere(url)).train, epochs, hooks()).result()
            left.extend([newer.weights, objects(server, url)])
        return send(self, called, **arguments)

    older = Job(url)
    monkeypatch.setattr(s3_client.Client, "send", freeze)
    with pytest.raises(TakenOverError, match="taken over by a newer job"):
        older.train(4, hooks(), background=False)

    assert objects(server, url) == left[1]
    assert names(url) == [f"epoch_{epochs}"]
    assert_same(dict(th.load_weights(f"{url}/output")), left[0])


def test_an_older_job_stops_at_its_next_save_and_sends_no_change(url, server, requests, tmp_path, caplog):
    older = Job(url)
    with pytest.raises(TakenOverError) as stop, older.open(hooks()) as run:
        newer = Job(elsewhere(url)).train(1, hooks())
        requests.clear()
        older.step()
        run.step_end()
        run.epoch_end()

    assert not isinstance(stop.value, OSError)
    assert not [request for request in requests if request[0] in CHANGES]
    assert "trying again" not in caplog.text and f"from process {os.getpid()}" in caplog.text
    assert th.tools.status(url).state == "finished"
    assert_same(dict(th.load_weights(f"{url}/output")), newer.weights)


def test_other_ranks_write_only_while_their_leader_holds_the_lease(url, server):
    with storage.locked(elsewhere(url)) as token, storage.sharing(url, token):
        storage.write_bytes(f"{url}/shards/0", b"ours")
        server.put(f"{url}/{lease.LEASE_NAME}", json.dumps({"token": "0" * 32, "owner": "a newer one"}).encode())
        server.begin_upload(f"{url}/shards/2")
        for action in (
            lambda: storage.clear_temporaries(f"{url}/shards"),
            lambda: storage.write_bytes(f"{url}/shards/1", b"late"),
            lambda: storage.link(f"{url}/shards/0", f"{url}/copy"),
            lambda: storage.remove(f"{url}/shards/0"),
            lambda: storage.confirm_held(url),
        ):
            with pytest.raises(TakenOverError, match="a newer one"):
                action()
        storage.write_bytes(f"{url}-beside/file", b"another folder")

    assert server.keys(url) == [lease.LEASE_NAME, "shards/0"]
    assert server.uploads(url) == ["shards/2"]


def test_a_takeover_during_a_sharded_save_stops_every_rank(url, server):
    output = torchrun(2, "-m", "tests.remote.overtaken", url).stdout

    assert "rank 0 was taken over" in output and "rank 1 was taken over" in output, output
    assert not [key for key in server.keys(url) if key.startswith("epoch_1")]


def test_tools_leave_a_live_job_its_lease_and_take_one_that_has_lapsed(url, server, monkeypatch):
    Job(url).train(2)
    tools = [
        lambda: th.tools.prune(url, keep_last=1),
        lambda: th.tools.rollback(url, "epoch_2"),
        lambda: th.tools.prune(url, keep_last=1, yes=True),
    ]
    server.put(path := f"{url}/{lease.LEASE_NAME}", held := json.dumps({"token": "0" * 32, "owner": "far"}).encode())
    for tool in tools:
        with pytest.raises(FolderInUseError, match="live job"):
            tool()
    assert server.get(path) == held

    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0)
    for tool in tools:
        tool()
    assert names(url) == ["epoch_2"] and lease.LEASE_NAME not in server.keys(url)


def test_a_holder_that_died_on_this_machine_is_known_to_be_gone(url, server, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    server.put(f"{url}/{lease.LEASE_NAME}", json.dumps({"token": "1" * 32, "owner": "killed"}).encode())
    (tmp_path / f"trainhooks-{'1' * 32}.lock").touch()
    assert storage.is_locked(url) is False
    with storage.locked(url, take_over=False):
        assert storage.is_locked(url)
    assert not list(tmp_path.iterdir())


def test_the_lease_is_renewed_until_a_renewal_finds_it_taken(url, server, requests, monkeypatch):
    def wait_for(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.01)
    with storage.locked(url):
        requests.clear()
        wait_for(lambda: "put_object" in dict(list(requests)))
        server.put(f"{url}/{lease.LEASE_NAME}", b"not even JSON")
        with pytest.raises(TakenOverError):
            wait_for(lambda: storage.confirm_held(url))
    assert server.get(f"{url}/{lease.LEASE_NAME}") == b"not even JSON"


def test_one_process_cannot_take_over_from_itself(url):
    with storage.locked(url):
        with pytest.raises(FolderInUseError, match="this process"), storage.locked(url):
            pass
        storage.write_bytes(f"{url}/file", b"still held")


def test_a_lost_answer_is_not_taken_for_a_rival(url, server, monkeypatch):
    send, answered = s3_client.Client.send, set()

    def lose_first_answers(self, method, **arguments):
        answer = send(self, method, **arguments)
        if method in CHANGES and (method, arguments["Key"]) not in answered:
            answered.add((method, arguments["Key"]))
            raise ConnectionResetError
        return answer

    monkeypatch.setattr(s3_client.Client, "send", lose_first_answers)
    with storage.locked(url, take_over=False):
        for content in (b"new", b"replaced"):
            storage.write_bytes(f"{url}/file", content)
        storage.link(f"{url}/file", f"{url}/copy")
        storage.remove(f"{url}/file")
    assert objects(server, url) == {"copy": b"replaced"}


@pytest.mark.parametrize("answer", [None, "NotImplemented", "PreconditionFailed"], ids=["ignored", "refused", "broken"])
def test_a_store_without_conditions_is_named_once_and_still_stops_the_older(url, server, monkeypatch, caplog, answer):
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    send = s3_client.Client.send

    def without_conditions(self, method, IfMatch=None, IfNoneMatch=None, **arguments):
        if answer and (IfMatch or IfNoneMatch):
            raise translate_boto_error(ClientError({"Error": {"Code": answer}}, method))
        return send(self, method, **arguments)

    monkeypatch.setattr(s3_client.Client, "send", without_conditions)
    with storage.locked(url):
        for content in (b"new", b"replaced"):
            storage.write_bytes(f"{url}/file", content)
        storage.link(f"{url}/file", f"{url}/copy")
        storage.remove(f"{url}/file")
        assert caplog.text.count("has no conditional writes") == 1
        with storage.locked(elsewhere(url)), pytest.raises(TakenOverError):
            storage.write_bytes(f"{url}/copy", b"stale")
    assert objects(server, url) == {"copy": b"replaced"}
