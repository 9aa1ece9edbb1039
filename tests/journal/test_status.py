"""What the folder says of a job that runs, has stopped, or has died without a word."""

import contextlib
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import trainhooks as th
from tests.cli.commands import cli
from tests.journal.jobs import Do, Reporting, crash_at
from tests.training import StopAt, contents
from trainhooks.journal import launches
from trainhooks.tools import history, status

FORMAT_1 = Path(__file__).parents[1] / "data/format_1"


def test_each_way_of_ending(tmp_path):
    hooks = [th.CheckpointHook(), th.BestCheckpointHook("score")]
    job = Reporting(tmp_path).train(3, [*hooks, StopAt(2)])
    found = status(tmp_path)
    assert (found.state, found.cause, found.step, found.newest, found.id) == (
        "preempted",
        "the test",
        2,
        "iter_2",
        job.run.id,
    )
    with pytest.raises(RuntimeError):
        Reporting(tmp_path).train(3, [*hooks, crash_at(6)], scores=[1, 3, 2])
    found = status(tmp_path)
    assert (found.state, found.last_error, found.step) == ("failed", "RuntimeError: out of memory", 5)
    seen = []
    Reporting(tmp_path).train(3, [*hooks, Do(7, lambda: seen.append(status(tmp_path).state))], scores=[1, 3, 2])
    found = status(tmp_path)
    assert (*seen, found.state, found.step, found.launches, found.steps_done_twice) == ("running", "finished", 9, 3, 2)
    assert (found.best, found.best_score, found.last_error) == ("epoch_2", 3, "RuntimeError: out of memory")
    assert sum(found.time_shares.values()) == pytest.approx(1) and min(found.time_shares.values()) > 0
    assert cli("status", tmp_path, "--json").json["state"] == "finished"
    assert "epoch_2, score 3" in cli("status", tmp_path).line("best")


def test_killed_job_is_running_then_lost_and_its_history_rewinds(tmp_path, monkeypatch):
    folder, command = tmp_path / "run", [sys.executable, "-m", "tests.journal.jobs", tmp_path / "run", "6"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"here\n"
        while status(folder).step < 5:
            time.sleep(0.05)
        assert status(folder).state == "running"
        assert "in use by a live job" in cli("rollback", folder, "--to", "epoch_1", status=2).err
    assert (job.returncode, status(folder).state) == (-9, "lost")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "another machine")
        assert status(folder).state == "running"
        elsewhere.setattr(launches, "SILENCE", 0)
        assert status(folder).state == "lost"
    assert history(Reporting(folder).train(3).directory) == history(Reporting(tmp_path / "b").train(3).directory)
    assert status(folder).steps_done_twice == 2


def test_error_is_stored_without_its_secrets_and_shown_as_text(tmp_path):
    def fail():
        raise OSError("\x1b[2Jcannot reach https://me:hunter2@example.org/data")

    with pytest.raises(OSError):
        Reporting(tmp_path).train(1, [Do(1, fail)])
    assert not any(b"hunter2" in data for data in map(Path.read_bytes, tmp_path.glob("journal/*")))
    assert "\\x1b[2Jcannot reach" in cli("status", tmp_path).out


def test_sweep_is_one_table_of_the_settings_that_differ(tmp_path):
    for number in (2, 10, 1):
        config = {"optimizer": {"lr": number / 100, "name": "adamw"}}
        with contextlib.suppress(RuntimeError):
            hooks = [th.BestCheckpointHook("score"), crash_at(1 if number == 10 else None)]
            Reporting(tmp_path / f"day/{number}").train(1, hooks, [number], config=config)
    (tmp_path / "day/notes").mkdir()
    assert [(run.state, run.settings, run.best_score) for run in status(tmp_path)] == [
        ("finished", {"optimizer.lr": 0.01}, 1),
        ("finished", {"optimizer.lr": 0.02}, 2),
        ("failed", {"optimizer.lr": 0.1}, None),
    ]
    assert cli("status", tmp_path).line("day/2").split() == ["day/2", "finished", "3", "1", "0.02", "score", "2"]
    assert len(cli("status", tmp_path, "--json").json) == 3
    assert "There is no run in" in cli("status", tmp_path / "day/notes", status=2).err


@pytest.mark.parametrize("kind", ["default", "safetensors", "sharded"])
def test_folder_of_format_1_shows_what_its_manifests_know(tmp_path, kind):
    folder = shutil.copytree(FORMAT_1 / kind, tmp_path / "run")
    before, found = contents(folder), status(folder)
    assert (found.state, found.step, found.newest, found.best, found.launches) == (
        "preempted",
        7,
        "iter_7",
        "epoch_1",
        None,
    )
    assert history(folder)[0]["epoch"] == 1 and "no journal" in cli("status", folder).out
    assert contents(folder) == before and not (folder / "journal").exists()
    assert th.tools.rollback(folder, "epoch_1").set_aside == ("iter_7",)


def test_commands_import_no_torch(tmp_path):
    Reporting(tmp_path / "run").train(2)
    script = (
        "import sys; from trainhooks.cli import main; root = sys.argv[1]; run = root + '/run'\n"
        "lines = ['status', root], ['status', run], ['history', run], ['rollback', run, '--to', 'epoch_1']\n"
        "assert not any(map(main, lines)) and not {'torch', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True)


def test_launch_that_cannot_load_shows_as_failed_and_changes_no_row(tmp_path):
    Reporting(tmp_path).train(3, [th.CheckpointHook(), StopAt(4)])
    rows, other = history(tmp_path), Reporting(tmp_path)
    with pytest.raises(th.MismatchError):
        other.train(3, model=torch.nn.Linear(1, 1), optimizer=None, lr_scheduler=None)
    found = status(tmp_path)
    assert (found.state, found.step, history(tmp_path)) == ("failed", 4, rows) and "Mismatch" in found.last_error
    assert Reporting(tmp_path).train(3).run.id == found.id
    assert (status(tmp_path).launches, status(tmp_path).steps_done_twice) == (3, 0)
