"""However often a run is stopped, its history is that of an unbroken one."""

import contextlib
import csv
import errno
import io
import math
import random
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import trainhooks as th
from tests.cli.commands import cli
from tests.durability import faults
from tests.journal.jobs import Do, Reporting, crash_at
from tests.training import StopAt, flip_bit
from trainhooks.journal import writer
from trainhooks.tools import history


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return history(Reporting(tmp_path_factory.mktemp("unbroken")).train(3).directory)


def steps_with(folder, *metrics, **arguments):
    with th.Run(folder, model=torch.nn.Linear(1, 1), **arguments) as run:
        for values in metrics:
            run.step_end(values)
    return run


def test_there_is_a_row_for_each_call_with_the_counters_after_it(unbroken):
    assert [(row["step"], row["epoch"], *list(row)[2:]) for row in unbroken[:5]] == [
        (1, 0, "loss"),
        (2, 0, "loss"),
        (3, 0, "loss"),
        (3, 1, "score"),
        (4, 1, "loss"),
    ]
    assert len(unbroken) == 12


def test_values_are_those_at_the_call(tmp_path):
    total, reused = torch.zeros(()), {}
    with th.Run(tmp_path, model=torch.nn.Linear(1, 1)) as run:
        for _ in range(2):
            reused["total"] = total.add_(1)
            run.step_end(reused)
        run.step_end()
        run.step_end({"later": None})
        run.step_end({"step": 7, "event": np.float32(0.5), "bad": -math.inf, "später\n": True})
        run.step_end({'a},{"step":': 1})
        run.step_end({"a},{": 1, "b": 2})
        run.epoch_end({"later": None, "score": 2})
    assert history(tmp_path) == [
        {"step": 1, "epoch": 0, "total": 1.0},
        {"step": 2, "epoch": 0, "total": 2.0},
        {"step": 5, "epoch": 0, "metric/step": 7.0, "event": 0.5, "bad": -math.inf, "später\n": 1.0},
        {"step": 6, "epoch": 0, 'a},{"step":': 1.0},
        {"step": 7, "epoch": 0, "a},{": 1.0, "b": 2.0},
        {"step": 7, "epoch": 1, "score": 2.0},
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("remote", [False, True])
def test_any_stops_and_crashes_leave_the_rows_of_an_unbroken_run(tmp_path, unbroken, seed, remote, monkeypatch):
    monkeypatch.setattr(writer, "_PART_BYTES", 700)
    dice, folder, ids = random.Random(seed), f"memory://{tmp_path.name}" if remote else tmp_path, set()
    for _ in range(5):
        stop = dice.choice([StopAt(dice.randint(1, 9)), StopAt(epoch=dice.randint(1, 2)), crash_at(dice.randint(1, 9))])
        job = Reporting(folder)
        with contextlib.suppress(RuntimeError):
            job.train(3, [th.CheckpointHook(every_steps=4, keep_last=1), stop])
        ids.add(job.run.id)
    assert history(Reporting(folder).train(3).directory) == unbroken
    assert len(ids) == 1


def test_resume_from_an_earlier_checkpoint_rewinds_further(tmp_path, unbroken):
    Reporting(tmp_path).train(3, [th.CheckpointHook(), StopAt(7)])
    flip_bit(tmp_path / "iter_7.pth")
    Reporting(tmp_path).train(3, [th.CheckpointHook(), StopAt(epoch=3)])
    assert history(tmp_path) == unbroken


def test_file_cut_at_any_byte_loses_only_the_torn_line(tmp_path, unbroken, caplog):
    (path,) = Path(Reporting(tmp_path).train(1).directory).glob("journal/*")
    whole = path.read_bytes()
    for length in range(whole.index(b"\n") + 1, len(whole), 7):
        path.write_bytes(whole[:length])
        assert history(tmp_path) == unbroken[: whole[: whole.rindex(b"\n", 0, length)].count(b'{"step":')]
    assert history(Reporting(tmp_path).train(3).directory) == unbroken
    assert not caplog.records


@pytest.mark.parametrize("junk", [b"\0" * 30, b"[1]", b'{"step":"x","epoch":0}', b'{"event":"beat","time":"x"}', b""])
def test_damaged_line_is_named_and_the_others_are_read(tmp_path, unbroken, junk, caplog):
    (path,) = Path(Reporting(tmp_path).train(3).directory).glob("journal/*")
    path.write_bytes(path.read_bytes() + junk + b"\n")
    assert history(tmp_path) == unbroken and path.name in caplog.text


def test_gap_is_told(tmp_path, unbroken, caplog):
    for epochs in (1, 2, 3):
        Reporting(tmp_path).train(epochs)
    (tmp_path / "journal/launch_0001_0000.jsonl").unlink()
    assert history(tmp_path) == unbroken[4:] and "up to step 3 is missing" in caplog.text


def test_journal_that_cannot_be_written_warns_and_catches_up(tmp_path, unbroken, caplog):
    with contextlib.ExitStack() as stack:
        stack.enter_context(faults.on("pwrite", ".jsonl", errno.ENOSPC))
        Reporting(tmp_path).train(3, [th.CheckpointHook(), Do(5, stack.close)], background=False)
    assert caplog.text.count("The journal is not up to date") == 1
    assert history(tmp_path) == unbroken


def test_fork_carries_on_its_parents_history_up_to_the_checkpoint(tmp_path, unbroken):
    parent = Reporting(tmp_path / "parent").train(3)
    source = th.LoadCheckpointHook(resume_from=tmp_path / "parent/epoch_1")
    with pytest.raises(RuntimeError):
        Reporting(tmp_path / "fork").train(3, [source, crash_at(5)])
    fork = Reporting(tmp_path / "fork").train(2, [source, th.CheckpointHook()])
    shutil.rmtree(tmp_path / "parent")
    assert history(Reporting(tmp_path / "fork").train(3).directory) == unbroken
    assert fork.run.id != parent.run.id


def test_run_that_takes_only_weights_has_a_history_of_its_own(tmp_path):
    Reporting(tmp_path / "parent").train(2)
    Reporting(tmp_path / "new").train(1, [th.LoadCheckpointHook(resume_from=tmp_path / "parent", load_all_state=False)])
    assert len(history(tmp_path / "new")) == 4


def test_without_a_journal_the_manifests_stand_in_then_and_later(tmp_path, unbroken):
    Reporting(tmp_path).train(2)
    shutil.rmtree(tmp_path / "journal")
    assert history(tmp_path) == [unbroken[3], unbroken[7]]
    assert history(Reporting(tmp_path).train(3).directory) == [unbroken[3], *unbroken[7:]]


def test_deleting_every_checkpoint_begins_a_new_run(tmp_path, unbroken):
    first = Reporting(tmp_path).train(1)
    th.CheckpointProcessor().remove_checkpoints(tmp_path / "epoch_1")
    assert Reporting(tmp_path).train(3).run.id != first.run.id
    assert history(tmp_path) == unbroken and th.tools.status(tmp_path).launches == 1


def test_id_is_refused_before_the_block(tmp_path):
    with pytest.raises(th.UsageError, match="once the block is entered"):
        _ = th.Run(tmp_path, model=torch.nn.Linear(1, 1)).id


class Following(th.Hook):
    def before_run(self, context):
        self.rows, self.threads = [], set()
        context.follow_history(lambda rows: self.rows.extend(rows) or self.threads.add(threading.current_thread()))


def test_follower_gets_the_whole_history_at_each_launch(tmp_path, unbroken, caplog):
    class Failing(th.Hook):
        def before_run(self, context):
            context.follow_history(lambda rows: 1 / 0)

    with pytest.raises(RuntimeError):
        Reporting(tmp_path).train(3, [th.CheckpointHook(), crash_at(6)])
    Reporting(tmp_path).train(3, [Failing(), hook := Following()])
    assert hook.rows == unbroken and threading.current_thread() not in hook.threads
    assert caplog.text.count("A follower of the history failed") == 1


def test_metric_on_a_device_is_not_read_before_a_save(tmp_path):
    reads = []

    class Remote(torch.Tensor):
        is_cpu, is_cuda = False, False

        def item(self):
            reads.append(self)
            return super().item()

    value = torch.zeros(()).as_subclass(Remote)
    with th.Run(tmp_path, model=torch.nn.Linear(1, 1), hooks=[]) as run:
        for _ in range(5):
            run.step_end({"loss": value.add_(1)})
        # A new name is checked once.
        assert len(reads) == 1
        run.step_end({"loss": 6})
        run.save()
        run.wait()
        assert [row["loss"] for row in history(tmp_path)] == [1, 2, 3, 4, 5, 6]


def test_command_prints_every_digit_and_keeps_names_as_text(tmp_path):
    names = ["=SUM(A1)", " +1", "-x", "@y", "a;=1", "two\nlines\x1b[31m", 'q"uote,']
    steps_with(tmp_path, {"loss": 1 / 3, "bad": math.nan}, dict.fromkeys(names, -1.5))
    header, first, second = csv.reader(io.StringIO(cli("history", tmp_path, "--csv").out))
    assert header[4:] == ["'=SUM(A1)", "' +1", "'-x", "'@y", "a;'=1", "two\\nlines\\x1b[31m", 'q"uote,']
    assert float(first[2]) == 1 / 3 and first[4] == "" and second[4] == "-1.5"
    assert cli("history", tmp_path, "--json").json[0] == {"step": 1, "epoch": 0, "loss": 1 / 3, "bad": "nan"}
    assert "\x1b" not in (table := cli("history", tmp_path).out) and "0.333333" in table
    assert "holds no run" in cli("history", tmp_path / "output", status=2).err
