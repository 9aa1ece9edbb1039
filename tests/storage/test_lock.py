"""One live job for a run folder."""

import errno
import fcntl
import os
import signal
import socket
import subprocess
import sys

import pytest

import trainhooks as th
from tests.training import Job, contents, names
from trainhooks import storage
from trainhooks.storage import file_lock, lock

OWNER = """
import sys, time, torch, trainhooks as th

with th.Run(sys.argv[1], model=torch.nn.Linear(1, 1), background=False) as run:
    run.epoch_end()
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    next(batches)
    print(batches._workers[0].pid, flush=True)
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(file_lock, "_PATIENCE_SECONDS", 0.1)


def failing_with(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


def test_second_job_is_refused_until_the_first_is_killed_though_its_worker_lives(tmp_path):
    worker = None
    with subprocess.Popen([sys.executable, "-c", OWNER, tmp_path], stdout=subprocess.PIPE) as owner:
        try:
            worker = int(owner.stdout.readline())
            before = contents(tmp_path)
            with pytest.raises(th.TrainhooksError, match=f"process {owner.pid} on {socket.gethostname()}"):
                Job(tmp_path).train(1)
            assert contents(tmp_path) == before
            # Stopped, the worker cannot notice its parent's death and leave.
            os.kill(worker, signal.SIGSTOP)
            owner.kill()
            owner.wait()
            with storage.locked(str(tmp_path)):
                os.kill(worker, 0)
        finally:
            owner.kill()
            if worker is not None:
                os.kill(worker, signal.SIGKILL)


def test_second_run_in_one_process_is_refused_and_the_first_keeps_its_lock(tmp_path):
    with Job(tmp_path).open():
        for _ in range(2):
            with pytest.raises(lock.FolderInUseError):
                Job(tmp_path).train(1)
    assert Job(tmp_path).train(1).run.progress.epoch == 1
    assert not (tmp_path / lock.LOCK_NAME).exists()


def test_child_that_exits_does_not_release_its_parents_lock(tmp_path):
    held = storage.locked(str(tmp_path))
    with held:
        if not (child := os.fork()):
            held.__exit__(None, None, None)
            os._exit(0)
        os.waitpid(child, 0)
        with pytest.raises(lock.FolderInUseError), storage.locked(str(tmp_path)):
            pass


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, caplog, code):
    monkeypatch.setattr(fcntl, "flock", failing_with(code))
    with storage.locked(str(tmp_path)):
        assert f"{tmp_path} has no locks" in caplog.text


def test_failing_lock_is_an_error_that_names_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing_with(errno.EIO))
    with pytest.raises(th.StorageError, match=f"{tmp_path}.*Input/output"), storage.locked(str(tmp_path)):
        pass


def test_full_disk_can_be_locked(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "write", failing_with(errno.ENOSPC))
    with storage.locked(str(tmp_path)), pytest.raises(lock.FolderInUseError, match="another process"):
        storage.locked(str(tmp_path)).__enter__()


@pytest.mark.parametrize("moment", ["save_model_state", "link"], ids=["before_the_commit", "before_the_pruning"])
def test_a_lock_that_the_file_server_dropped_ends_the_job(tmp_path, monkeypatch, moment):
    def drop_lock(self, *arguments):
        if job.run.progress.epoch == 2:
            monkeypatch.setattr(os, "pread", failing_with(errno.EIO))
        return getattr(th.CheckpointProcessor, moment)(self, *arguments)

    job, processor = Job(tmp_path), type("Processor", (th.CheckpointProcessor,), {moment: drop_lock})()
    with pytest.raises(lock.TakenOverError, match="lost its lock.*Input/output"):
        job.train(3, [th.CheckpointHook(keep_last=1, max_failed_saves=5)], processor=processor, background=False)
    monkeypatch.undo()

    assert names(tmp_path) == (["epoch_1", "epoch_2"] if moment == "link" else ["epoch_1"])
    assert Job(tmp_path).train(3).run.progress.epoch == 3


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_job_that_the_lock_did_not_keep_out_is_noticed_and_keeps_the_file(tmp_path, is_deleted):
    path = tmp_path / lock.LOCK_NAME
    with storage.locked(str(tmp_path)):
        if is_deleted:
            path.unlink()
        storage.confirm_held(str(tmp_path))
        path.write_text("process 1 on another host")
        with pytest.raises(lock.TakenOverError, match="process 1 on another host"):
            storage.confirm_held(str(tmp_path))
    assert path.exists()


@pytest.mark.parametrize("option", ["nolock", "local_lock=flock", "local_lock=all", "localflock", "local_lock=none"])
def test_a_mount_that_keeps_locks_to_one_host_gets_a_warning(tmp_path, monkeypatch, caplog, option):
    (folder := tmp_path / "a mount" / "run").mkdir(parents=True)
    (table := tmp_path / "mounts").write_text(
        f"root / nfs rw,nolock 0 0\nserver:/x {tmp_path}/a\\040mount nfs4 rw,{option},hard 0 0\n"
        f"server:/y {tmp_path}/a\\040mount/ru nfs rw,nolock 0 0\n"
    )
    monkeypatch.setattr(file_lock, "_MOUNT_TABLE", table)
    with storage.locked(str(folder)):
        assert caplog.text.count(f"mounted with {option}") == len(caplog.records) == (option != "local_lock=none")
