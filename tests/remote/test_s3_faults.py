"""Kills, outages and mistakes on S3."""

import gc
import signal
import subprocess
import sys
import threading
from pathlib import Path

import fsspec.config
import pytest
from torch.utils.data import DataLoader

import trainhooks as th
from tests.remote import killed
from tests.training import Augmented, Job, assert_same, names
from trainhooks import storage
from trainhooks.storage import retries


@pytest.mark.parametrize(
    ("processor", "file"), [("CheckpointProcessor", "epoch_2.pth"), ("ShardedProcessor", "epoch_2.distcp/__0_0.distcp")]
)
def test_a_job_killed_during_an_upload_publishes_nothing_and_resumes(url, server, tmp_path, processor, file):
    command = [sys.executable, "-m", "tests.remote.killed", url, processor]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], timeout=300).returncode == -signal.SIGKILL
    assert file in server.uploads(url)
    assert file not in server.keys(url)
    assert names(url) == ["epoch_1"]
    server.begin_upload(f"{url}/another_run/epoch_1.pth")

    resumed = killed.train(url, processor)

    assert resumed.run.resumed_from == f"{url}/epoch_1"
    assert_same(resumed.weights, killed.train(tmp_path, processor).weights)
    assert server.uploads(url) == ["another_run/epoch_1.pth"]


def test_the_server_goes_away_and_comes_back(url, server, requests, tmp_path, monkeypatch):
    job = Job(url).train(1)
    keys = server.keys(url)
    server.kill()
    try:
        for action in (lambda: Job(url).train(2), lambda: names(url), lambda: th.load_weights(f"{url}/epoch_1.pth")):
            requests.clear()
            retries._outages.clear()
            with pytest.raises(th.StorageError, match="127.0.0.1") as failure:
                action()
            assert not isinstance(failure.value, FileNotFoundError)
            assert len(requests) == len(retries.PAUSES) + 1
    finally:
        restart = threading.Thread(target=server.start)
        restart.start()
    # A save that begins while the server is down gets through, if the server is back within the retries.
    monkeypatch.setattr(retries, "PAUSES", (0.25,) * 720)
    monkeypatch.setattr(retries, "WINDOW", 180)
    retries._outages.clear()
    try:
        th.CheckpointProcessor().save_checkpoints(job.state, f"{url}-other/saved")
    finally:
        restart.join()

    assert_same(dict(th.load_weights(f"{url}-other/saved")), job.weights)
    assert server.keys(url) == keys
    assert_same(Job(url, seed=1).train(2).weights, Job(tmp_path).train(2).weights)


@pytest.mark.parametrize(
    ("failing", "ending"), [("list_objects_v2", "/run/"), ("get_object", "epoch_2.json"), ("get_object", "epoch_2.pth")]
)
def test_a_failed_listing_or_read_is_neither_a_fresh_start_nor_damage(url, server, requests, failing, ending):
    def fault(method, key):
        if method == failing and key.endswith(ending):
            raise ConnectionResetError("reset")

    Job(url).train(2)
    keys, requests.fault = server.keys(url), fault

    with pytest.raises(th.StorageError, match="reset"):
        Job(url).train(3)
    assert all(key.startswith("journal/") for key in set(server.keys(url)) ^ set(keys))


def test_every_request_may_fail_once(url, requests, tmp_path):
    failed = set()

    def fault(*request):
        if request not in failed:
            failed.add(request)
            raise TimeoutError

    requests.fault = fault
    Job(url).train(1, [th.CheckpointHook(keep_last=1)])

    assert_same(Job(url, seed=1).train(2, [th.CheckpointHook(keep_last=1)]).weights, Job(tmp_path).train(2).weights)
    assert names(url) == ["epoch_2"]


def test_a_failed_save_prunes_nothing(url, requests):
    def fault(method, key):
        if method == "upload_part" and key.endswith("epoch_2.pth"):
            raise ConnectionResetError("reset")

    requests.fault = fault
    with pytest.raises(th.StorageError, match="epoch_2.pth"):
        Job(url).train(2, [th.CheckpointHook(keep_last=1)])
    assert names(url) == ["epoch_1"]


def test_a_missing_bucket_is_an_error_and_is_not_created(server):
    missing = "s3://misspelt/run"
    for action in (
        lambda: Job(missing).train(1),
        lambda: names(missing),
        lambda: th.load_weights(f"{missing}/epoch_1.pth"),
        lambda: th.CheckpointProcessor().save_checkpoints(Job(missing).state, f"{missing}/latest"),
    ):
        with pytest.raises(th.StorageError, match="no bucket 'misspelt'"):
            action()
    assert [bucket["Name"] for bucket in server.client.list_buckets()["Buckets"]] == ["runs"]


def test_wrong_credentials_fail_at_once(url, requests, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {**fsspec.config.conf["s3"], "key": "wrong", "secret": "wrong"})

    with pytest.raises(th.StorageError, match="Check the credentials"):
        Job(url).train(1)
    # A refused question about one key is put again as a listing, and nothing is retried.
    assert len(requests) <= 4


class ReadsTheBucket(Augmented):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def __getitem__(self, index):
        assert storage.read_bytes(self.path, 10) == b"sample"
        if index == 0:
            gc.collect()
        return super().__getitem__(index)


def test_forked_workers_use_the_bucket_and_leave_the_writer_its_connections(url, tmp_path, caplog):
    def train(directory, dataset):
        job = Job(directory)
        job.loader = DataLoader(dataset, batch_size=4, num_workers=1, multiprocessing_context="fork", timeout=120)
        return job.train(2, [th.CheckpointHook(every_steps=1, keep_last=1)])

    storage.write_bytes(f"{url}-data", b"sample")
    train(url, ReadsTheBucket(f"{url}-data"))

    assert_same(dict(th.load_weights(url)), train(tmp_path, Augmented()).weights)
    assert "trying again" not in caplog.text
