"""The measured step and save, against ``grace_seconds`` and SLURM's end time. The tests move the clock."""

import re
import time
from types import SimpleNamespace

import pytest

import trainhooks as th
from tests.hooks.metadata import until
from tests.journal.jobs import Do
from tests.training import Job, alarms, assert_same, names
from trainhooks.hooks import time_limit

# It gives seconds since 1970 only when asked to, and heeds a filter in the environment, as the real one does.
SQUEUE = """#!/bin/sh
[ "$*" = "--noheader --jobs=42 --format=%A %e" ] && [ "$SLURM_TIME_FORMAT" = %s ] && [ -z "$SQUEUE_STATES" ] &&
    /bin/cat "${0%/*}/answer"
echo >> "${0%/*}/calls"
"""


@pytest.fixture
def clock(monkeypatch):
    clock, monotonic, wall = SimpleNamespace(ahead=0.0), time.monotonic, time.time
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + clock.ahead)
    monkeypatch.setattr(time, "time", lambda: wall() + clock.ahead)
    return clock


def train(directory, clock, hooks, *, step=0, first_step=0, validation=0, save=0, epochs=3):
    class Slow(th.Hook):
        def after_step(self, context):
            clock.ahead += step + first_step * (context.step == 1)

        def after_epoch(self, context):
            clock.ahead += validation

    class SlowSaves(th.CheckpointProcessor):
        def save_model_state(self, state_dict, file):
            clock.ahead += save
            super().save_model_state(state_dict, file)

    return Job(directory).train(epochs, [*hooks, Slow()], processor=SlowSaves(), background=False)


@pytest.mark.parametrize(
    ("times", "told"),
    [
        ({"step": 100, "save": 150, "first_step": 1000}, None),
        ({"step": 100, "save": 250}, r"taken 10\d\.\d+ s, and a save 25\d\."),
        ({"validation": 400}, r"taken 40\d\.\d+ s, and a save comes on top"),
        ({"save": 400, "epochs": 1}, r"a save 40\d\."),
    ],
)
def test_grace_warns_once_if_a_step_and_a_save_do_not_fit(tmp_path, clock, caplog, times, told):
    assert (
        train(tmp_path, clock, [th.CheckpointHook(), th.PreemptionHook(grace_seconds=300)], **times).exit_code is None
    )
    assert [bool(re.search(f"300 s of notice.*{told}", text)) for text in alarms(caplog)] == [True] * bool(told)


def test_grace_does_not_wait_for_a_distant_first_save(tmp_path, clock, caplog):
    told = []
    hooks = [th.CheckpointHook(every_epochs=None), th.PreemptionHook(grace_seconds=100)]
    train(tmp_path, clock, [*hooks, Do(5, lambda: told.extend(alarms(caplog)))], step=40, save=70)
    saves = [(item.name, item.reasons) for item in th.list_checkpoints(tmp_path)]
    assert saves == [("iter_3", ("grace_seconds",)), ("epoch_3", ("last",))]
    assert len(told) == 1


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        (folder / "squeue").write_text(SQUEUE)
        (folder / "squeue").chmod(0o755)
        (folder / "calls").touch()

    def ends_in(self, seconds):
        """This job has its array's number, so another task is listed too."""
        (self.folder / "next").write_text(f"43 1\n42 {'NONE' if seconds is None else round(time.time() + seconds)}\n")
        (self.folder / "next").replace(self.folder / "answer")

    def await_reading(self):
        calls = self.folder / "calls"
        target = calls.stat().st_size + 3
        until(lambda: calls.stat().st_size >= target)


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    for name, value in {"PATH": tmp_path, "SLURM_JOB_ID": 42, "SQUEUE_STATES": "PD", "SLURM_TIME_FORMAT": "%c"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(time_limit, "_SHORTEST_PAUSE", 0.005)
    monkeypatch.setattr(time_limit, "_LONGEST_PAUSE", 0.005)
    return Slurm(tmp_path)


def test_it_has_saved_before_the_end_with_no_signal(tmp_path, clock, slurm, caplog):
    slurm.ends_in(1050)
    hooks = [Do(1, slurm.await_reading), th.CheckpointHook(), th.PreemptionHook(signals=())]
    assert train(tmp_path / "b", clock, hooks, step=100, save=150).exit_code == 75
    # Step 5 ends at 650 s, and one more step, two saves and the margin would end at 1060 s.
    assert names(tmp_path / "b") == ["epoch_1", "iter_5"]
    assert "Stopped by SLURM's time limit" in caplog.text
    slurm.ends_in(None)
    assert_same(Job(tmp_path / "b").train(3, hooks[1:]).weights, Job(tmp_path / "a").train(3).weights)
    assert alarms(caplog) == []


@pytest.mark.parametrize(("at_first", "then", "status"), [(300, 9000, None), (300, None, None), (None, 5, 75)])
def test_it_follows_a_limit_that_is_changed(tmp_path, clock, slurm, monkeypatch, at_first, then, status):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(round(time.time() + 300)))
    slurm.ends_in(at_first)
    hooks = [Do(1, slurm.await_reading), Do(2, lambda: (slurm.ends_in(then), slurm.await_reading()))]
    assert train(tmp_path / "run", clock, [*hooks, th.PreemptionHook()], step=50).exit_code == status


def test_an_outage_of_the_controller_keeps_the_last_answer(tmp_path, clock, slurm, caplog):
    slurm.ends_in(300)
    hooks = [Do(1, slurm.await_reading), Do(2, lambda: ((tmp_path / "answer").unlink(), slurm.await_reading()))]
    assert train(tmp_path / "run", clock, [*hooks, th.PreemptionHook()], step=50).exit_code == 75
    assert alarms(caplog) == []


@pytest.mark.parametrize(("seconds", "status", "warnings"), [(300, 75, 0), (-300, None, 1)])
def test_without_squeue_the_variable_counts_unless_it_is_stale(
    tmp_path, clock, slurm, monkeypatch, caplog, seconds, status, warnings
):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(round(time.time() + seconds)))
    hooks = [Do(1, slurm.await_reading), th.CheckpointHook(), th.PreemptionHook()]
    assert train(tmp_path / "run", clock, hooks, step=50).exit_code == status
    assert ["end time is not known" in text for text in alarms(caplog)] == [True] * warnings


@pytest.mark.parametrize("under_submitit", [True, False])
def test_it_is_off_under_submitit_and_when_told(tmp_path, slurm, monkeypatch, under_submitit):
    slurm.ends_in(-1)
    if under_submitit:
        monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    hook = th.PreemptionHook() if under_submitit else th.PreemptionHook(slurm_margin_seconds=None)
    assert Job(tmp_path / "run").train(1, [Do(1, lambda: time.sleep(0.1)), hook]).exit_code is None
    assert (tmp_path / "calls").read_text() == ""
