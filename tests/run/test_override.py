"""``override``, and the warning for a setting that a resume does not take."""

import argparse
import copy

import pytest
import torch
from torch.optim import lr_scheduler as lrs

import trainhooks as th
from tests.training import StopAt, alarms, assert_same


def warm_up(optimizer):
    return lrs.LinearLR(optimizer, 0.3, total_iters=2)


def by_function(optimizer, length):
    options = argparse.Namespace(length=length)
    return lrs.LambdaLR(optimizer, lambda step: 1 - step / (options.length + 1))


def by_config(optimizer, length):
    config = {"schedule": {"length": length}}

    def share(step):
        return step / (config["schedule"]["length"] + 1)

    return lrs.LambdaLR(optimizer, lambda step: 1 - share(step))


# Each is built from the optimizer, its rate and a length.
SCHEDULES = {
    "cosine": lambda o, lr, n: lrs.CosineAnnealingLR(o, n, eta_min=1e-4),
    "multi_step": lambda o, lr, n: lrs.MultiStepLR(o, [n // 4, n - 1], 0.3),
    "function": lambda o, lr, n: by_function(o, n),
    "config": lambda o, lr, n: by_config(o, n),
    "one_cycle": lambda o, lr, n: lrs.OneCycleLR(o, lr, total_steps=n + 1),
    "cyclic": lambda o, lr, n: lrs.CyclicLR(o, lr, 1.0, n),
    "sequential": lambda o, lr, n: lrs.SequentialLR(o, [warm_up(o), lrs.CosineAnnealingLR(o, n - 2)], [2]),
    "chained": lambda o, lr, n: lrs.ChainedScheduler([warm_up(o), lrs.ExponentialLR(o, 1 - 1 / n)]),
    "two": lambda o, lr, n: {"warm": warm_up(o), "decay": lrs.CosineAnnealingLR(o, n)},
}
OTHERS = {
    "none": lambda o, lr, n: None,
    "plateau": lambda o, lr, n: lrs.ReduceLROnPlateau(o, factor=4 / n, patience=0),
}
BOTH = ("lr", "lr_scheduler")
STEPS = 8


class Launch:
    """``seen`` has the groups' settings at each step that this launch took."""

    def __init__(self, folder, kind, lr=0.1, length=8, *, stop=None, by_hand=False, optimizer=None, **start):
        torch.manual_seed(0)
        self.model, self.seen = torch.nn.Linear(2, 1), {}
        groups = [{"params": [self.model.weight]}, {"params": [self.model.bias], "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, copy.copy(lr), **(optimizer or {}))
        given = (SCHEDULES | OTHERS)[kind](self.optimizer, float(lr), length)
        schedulers = list(given.values()) if isinstance(given, dict) else [given] if given else []
        hooks = [th.CheckpointHook(), th.LoadCheckpointHook(**start), StopAt(stop)]
        run = th.Run(folder, model=self.model, optimizer=self.optimizer, lr_scheduler=given, hooks=hooks, audit="error")
        try:
            with run:
                self.moments = copy.deepcopy(self.optimizer.state_dict()["state"])
                run.epoch_start(1)
                for _ in run.batches(range(STEPS)):
                    if run.progress.step == STEPS:
                        break
                    self.seen[run.progress.step] = [
                        (float(group["lr"]), group["betas"], group["weight_decay"])
                        for group in self.optimizer.param_groups
                    ]
                    self.model(torch.randn(2)).square().backward()
                    self.optimizer.step()
                    self.optimizer.zero_grad()
                    for scheduler in schedulers:
                        scheduler.step(*([1.0] if kind == "plateau" else []))
                    self.optimizer.param_groups[0]["lr"] *= 0.9 if by_hand else 1
                    run.step_end()
        except SystemExit:
            pass

    def follows(self, other, first=3):
        assert self.seen == {step: seen for step, seen in other.seen.items() if step >= first}


@pytest.fixture
def warnings(caplog):
    return lambda: alarms(caplog)


@pytest.mark.parametrize("kind", SCHEDULES)
def test_the_new_rate_and_schedule_take_over_and_a_later_launch_changes_nothing(tmp_path, kind, warnings):
    new = {"lr": 0.03, "length": 12, "override": BOTH}
    first = Launch(tmp_path / "run", kind, stop=3)
    fork = Launch(tmp_path / "fork", kind, resume_from=tmp_path / "run", **new)
    assert_same(fork.moments, first.optimizer.state_dict()["state"])
    fork.follows(Launch(tmp_path / "always", kind, **new))
    Launch(tmp_path / "run", kind, stop=5, **new)
    again = Launch(tmp_path / "run", kind, **new)
    again.follows(fork, 5)
    assert_same(again.model.state_dict(), fork.model.state_dict())
    assert not warnings()


@pytest.mark.parametrize("kind", ["cosine", "sequential", "chained", "one_cycle"])
@pytest.mark.parametrize(("named", "lr", "length"), [("lr", 0.03, 8), ("lr_scheduler", 0.1, 12)])
def test_only_what_is_named_is_taken(tmp_path, kind, named, lr, length, warnings):
    Launch(tmp_path / "run", kind, stop=3)
    # This schedule's rates are its own arguments.
    owns_rate = kind == "one_cycle" and named == "lr_scheduler"
    seen = Launch(tmp_path / "run", kind, 0.03, 12, override=named).seen
    expected = Launch(tmp_path / "always", kind, 0.03 if owns_rate else lr, length).seen
    assert [seen[step][1][0] for step in range(3, 8)] == pytest.approx([expected[step][1][0] for step in range(3, 8)])
    assert [all(repr(word) in text for word in BOTH) for text in warnings()] == ([] if owns_rate else [True])


@pytest.mark.parametrize("kind", [*SCHEDULES, *OTHERS])
def test_an_unchanged_command_never_warns_and_a_changed_one_does(tmp_path, kind, warnings):
    Launch(tmp_path, kind, stop=3, by_hand=True)
    Launch(tmp_path, kind, stop=5, by_hand=True)
    assert not warnings()
    Launch(tmp_path, kind, length=12)
    assert ["override=('lr_scheduler',)" in text for text in warnings()] == ([] if kind == "none" else [True])


@pytest.mark.parametrize("kind", ["none", "plateau", "cosine"])
def test_override_left_on_keeps_what_the_job_did_to_the_rate_since(tmp_path, kind):
    new = {"lr": 0.03, "length": 12, "override": BOTH, "by_hand": True}
    Launch(tmp_path / "run", kind, stop=3, by_hand=True)
    fork = Launch(tmp_path / "fork", kind, resume_from=tmp_path / "run", **new)
    assert kind == "cosine" or fork.seen[3][0][0] == 0.03
    assert kind != "plateau" or fork.seen[4][1][0] == pytest.approx(0.01)
    Launch(tmp_path / "run", kind, stop=5, **new)
    Launch(tmp_path / "run", kind, **new).follows(fork, 5)


def test_an_ignored_setting_is_told_until_it_is_taken(tmp_path, warnings):
    new = {"lr": 0.03, "optimizer": {"betas": (0.5, 0.6), "weight_decay": 0.2}}
    expected = Launch(tmp_path / "unchanged", "cosine").seen
    Launch(tmp_path / "run", "cosine", stop=2)
    for stop in (3, 4):
        assert Launch(tmp_path / "run", "cosine", stop=stop, **new).seen == {stop - 1: expected[stop - 1]}
    assert ["group 0 lr: 0.1 -> 0.03" in text and "override=" in text for text in warnings()] == [True, True]
    Launch(tmp_path / "run", "cosine", stop=5, override=["lr", "betas", "weight_decay"], **new)
    Launch(tmp_path / "run", "cosine", **new).follows(Launch(tmp_path / "always", "cosine", **new), 5)
    assert len(warnings()) == 2


@pytest.mark.parametrize(
    ("old", "new"), [("multi_step", "sequential"), ("plateau", "cosine"), ("chained", "one_cycle"), ("cosine", "none")]
)
def test_a_schedule_of_another_kind(tmp_path, old, new, warnings):
    Launch(tmp_path / "run", old, stop=3)
    Launch(tmp_path / "run", new, override="lr_scheduler").follows(Launch(tmp_path / "always", new))
    assert not warnings()


def test_a_first_schedule_starts_where_the_run_is(tmp_path, warnings):
    Launch(tmp_path / "run", "none", stop=3)
    seen = Launch(tmp_path / "run", "cosine", override="lr_scheduler").seen
    assert list(seen.values()) == list(Launch(tmp_path / "always", "cosine").seen.values())[:5]
    assert "starts from its first step" in warnings()[0]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="With this torch, such a resume is refused by name")
def test_a_rate_that_is_a_tensor_stays_one(tmp_path):
    Launch(tmp_path / "run", "cosine", torch.tensor(0.1), stop=3)
    changed = Launch(tmp_path / "run", "cosine", torch.tensor(0.03), 12, override=BOTH)
    changed.follows(Launch(tmp_path / "always", "cosine", torch.tensor(0.03), 12))
    assert isinstance(changed.optimizer.param_groups[0]["lr"], torch.Tensor)


@pytest.mark.parametrize("kind", ["cosine", "sequential"])
def test_a_checkpoint_that_does_not_say_how_it_was_built(tmp_path, kind, warnings):
    first = Launch(tmp_path / "run", kind, stop=3)
    given = SCHEDULES[kind](torch.optim.SGD([{"params": [item]} for item in first.model.parameters()], 0.1), 0.1, 8)
    given.load_state_dict(torch.load(tmp_path / "run/iter_3_trainer_state.pth")["lr_scheduler"])
    state = th.TrainingState(first.model, first.optimizer, given, progress=th.Progress(step=3))
    source = th.CheckpointProcessor().save_checkpoints(state, tmp_path / "by_hand")
    Launch(tmp_path / "same", kind, resume_from=source)
    assert not warnings()
    Launch(tmp_path / "ignored", kind, 0.03, 12, resume_from=source)
    assert "T_max" in warnings()[0] and "lr: 0.1 -> 0.03" in warnings()[0]
    taken = Launch(tmp_path / "taken", kind, 0.03, 12, resume_from=source, override=BOTH)
    taken.follows(Launch(tmp_path / "always", kind, 0.03, 12))


def test_what_override_cannot_do_is_refused(tmp_path):
    with pytest.raises(th.UsageError, match=r"'weight_decy'.*Did you mean 'weight_decay'"):
        Launch(tmp_path, "cosine", override=["lr", "weight_decy"])
    with pytest.raises(th.UsageError, match="list of names"):
        th.LoadCheckpointHook(override={"lr": 0.1})
    Launch(tmp_path, "one_cycle", stop=7)
    with pytest.raises(th.MismatchError, match="does not reach the stored position"):
        Launch(tmp_path, "one_cycle", length=4, override="lr_scheduler")


@pytest.mark.parametrize("kind", ["sequential", "chained"])
def test_the_audit_does_not_put_back_a_schedule_that_was_ignored_at_first(tmp_path, kind):
    Launch(tmp_path / "run", kind, stop=2)
    Launch(tmp_path / "run", kind, length=12, stop=3)
    Launch(tmp_path / "run", kind, length=12, override="lr_scheduler").follows(
        Launch(tmp_path / "new", kind, length=12)
    )
