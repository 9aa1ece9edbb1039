"""A save by steps reads optimizer state and frozen weights after its stall, and still holds the moment of the save."""

import contextlib
import copy
import threading

import pytest
import torch
from accelerate import Accelerator
from torch import nn

import trainhooks as th
from tests.saving.deferring import Wide, needs_deferral, raw_eraser, writer_held
from tests.training import StopAt, alarms, names
from trainhooks.compat.lazy_copies import is_marked
from trainhooks.saving import pending, staging
from trainhooks.state import frozen_base

pytestmark = needs_deferral


def load_zeros(job):
    state = copy.deepcopy(job.optimizer.state_dict())
    state["state"][2]["exp_avg"].zero_()
    job.optimizer.load_state_dict(state)


def step_without_hooks(job):
    job.model(torch.randn(2, 256)).sum().backward()
    type(job.optimizer).step.__wrapped__(job.optimizer)


RESETS = {
    "in place": lambda job: job.moment.zero_(),
    "through data": lambda job: job.moment.data[7, 7].add_(1),
    "through numpy": lambda job: job.moment.numpy().fill(0),
    "new data": lambda job: setattr(job.moment, "data", torch.zeros(256, 256)),
    "new tensor": lambda job: job.optimizer.state[job.model[1].weight].update(exp_avg=torch.zeros(256, 256)),
    "cleared": lambda job: job.optimizer.state.clear(),
    "loaded": load_zeros,
    "a step without hooks": step_without_hooks,
    "a whole step": lambda job: job.steps(1),
}


@pytest.mark.parametrize("reset", RESETS.values(), ids=RESETS)
def test_moments_that_are_reset_right_after_step_end_are_stored_as_they_were(tmp_path, caplog, reset):
    job = Wide(tmp_path, fused=True)
    with job.open(), writer_held():
        expected = job.steps(2)
        assert job.is_deferred
        reset(job)
    job.assert_stored("iter_2", expected)
    assert alarms(caplog) == []


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_steps_take_over_from_a_late_writer_and_no_tensor_moves(tmp_path, options):
    job = Wide(tmp_path, **options)
    with job.open():
        job.steps(1)
        address = job.moment.data_ptr()
        for step in (2, 4):
            with writer_held():
                expected = job.steps(1)
                assert job.is_deferred
                job.steps(1)
            job.run.wait()
            job.assert_stored(f"iter_{step}", expected)
    assert job.moment.data_ptr() == address and not job.optimizer._optimizer_step_pre_hooks


def test_job_that_writes_between_steps_gets_copies_at_once_from_then_on(tmp_path):
    job = Wide(tmp_path)
    with job.open():
        job.steps(2)
        job.moment.zero_()
        job.steps(2)
        assert not job.is_deferred


def test_resumed_job_defers_too_also_within_a_wrapper(tmp_path):
    for _ in range(2):
        job = Wide(tmp_path)
        job.optimizer = Accelerator(cpu=True).prepare(job.optimizer)
        with job.open():
            expected = job.steps(2)
            assert job.is_deferred
    job.assert_stored("iter_4", expected)


def test_step_that_a_scaler_skips_leaves_the_save_whole(tmp_path):
    job, scaler = Wide(tmp_path), torch.amp.GradScaler("cpu")
    with job.open(every=1), writer_held():
        expected = job.steps(1)
        scaler.scale(job.model(torch.full((2, 256), torch.inf)).sum()).backward()
        scaler.step(job.optimizer)
        assert job.is_deferred
    job.assert_stored("iter_1", expected)


def test_state_with_an_older_numpy_view_is_copied_at_once(tmp_path):
    job = Wide(tmp_path)
    with job.open(), writer_held():
        job.steps(1)
        view = job.moment.numpy()
        expected = job.steps(1)
        view[7, 7] = 1
        assert job.moment[7, 7] == 1
    job.assert_stored("iter_2", expected)


class Subclass(torch.optim.AdamW):
    pass


class Asks(th.Hook):
    def after_step(self, context):
        context.request_save("best")


@pytest.mark.parametrize("case", ["subclass", "another reason", "by hand", "epoch", "foreground", "off"])
def test_only_known_optimizers_and_saves_that_may_slip_are_deferred(tmp_path, monkeypatch, case):
    monkeypatch.setenv("TRAINHOOKS_DEFER", "off" if case == "off" else "")
    job, action = Wide(tmp_path, Subclass if case == "subclass" else torch.optim.AdamW), case in ("by hand", "epoch")
    hooks = [Asks()] if case == "another reason" else []
    with job.open(*hooks, every=9 if action else 1, background=case != "foreground") as run:
        job.steps(1)
        if case == "epoch":
            run._opened().context.request_save("every_minutes")
        if action:
            run.save() if case == "by hand" else run.epoch_end()
        assert not job.is_deferred
    assert len(names(tmp_path)) == 1


def test_unknown_choice_is_refused_on_entering(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINHOOKS_DEFER", "gpu")
    with pytest.raises(th.UsageError, match="TRAINHOOKS_DEFER must be one of off, cpu, cuda"):
        Wide(tmp_path).open().__enter__()


def drop_a_save(job):
    job.steps(2)
    with writer_held():
        job.model(torch.randn(2, 256)).sum().backward()
        job.optimizer.step()
        erase = raw_eraser(job.moment)
        job.run.step_end()
        erase()
    job.run.wait()


@pytest.mark.parametrize(
    ("then", "name", "reason"),
    [("a step", "iter_4", "every_steps"), ("a stop", "iter_4", "preemption"), ("the end", "iter_3", "last")],
)
def test_write_through_an_old_pointer_drops_the_save_and_the_next_chance_takes_it(tmp_path, caplog, then, name, reason):
    job, stop = Wide(tmp_path), StopAt(4 if then == "a stop" else None)
    with contextlib.suppress(SystemExit), job.open(stop, every=3, save_last=then == "the end"):
        drop_a_save(job)
        assert names(tmp_path) == []
        job.steps(then != "the end")
        assert then == "the end" or not job.is_deferred
    assert [(item.name, item.reasons) for item in th.list_checkpoints(tmp_path)] == [(name, (reason,))]
    job.assert_stored(name, job.state)
    assert len(alarms(caplog)) == 1 and "iter_3 was dropped" in alarms(caplog)[0]


def test_probe_for_gpus_sees_one_element_change():
    tensor = torch.randn(1 << 16)
    before = pending._probe(tensor, whole=True)
    assert pending._same(pending._probe(tensor.clone(), whole=True), before)
    tensor[12345] += 1
    assert not pending._same(pending._probe(tensor, whole=True), before)


@pytest.fixture
def hashed_in_the_stall(monkeypatch):
    sizes, real = [], frozen_base.local_fingerprint
    monkeypatch.setattr(frozen_base, "local_fingerprint", lambda value: (sizes.append(value.numel()), real(value))[1])
    return sizes


def test_frozen_weights_are_hashed_off_the_training_thread_as_they_were(tmp_path, hashed_in_the_stall):
    for launch in range(2):
        job = Wide(tmp_path, frozen=True)
        with job.open(), writer_held():
            expected = job.steps(2)
            if launch:
                job.model[0].weight.data.add_(1)
                job.model[0].weight.data.copy_(expected[0]["0.weight"])
        assert not is_marked(job.model[0].weight)
    assert hashed_in_the_stall == [256, 256]
    assert list(th.load_weights(tmp_path / "iter_4")) == ["1.weight", "1.bias"]
    job.assert_stored("iter_4", expected)


@pytest.mark.parametrize("way", ["data", "older view", "new parameter"])
def test_frozen_weight_that_differs_only_at_the_moment_of_the_save_is_stored(tmp_path, caplog, way):
    job = Wide(tmp_path, frozen=True)
    layer, base = job.model[0], job.model[0].weight.clone()
    view = layer.weight.numpy() if way == "older view" else None
    with job.open(), writer_held():
        if way == "new parameter":
            layer.weight = nn.Parameter(base + 1, requires_grad=False)
        else:
            (layer.weight.data if view is None else view)[7, 7] += 1
        expected = job.steps(2)
        layer.weight.data.copy_(base)
    assert "0.weight" in th.load_weights(tmp_path / "iter_2")
    job.assert_stored("iter_2", expected)
    assert not [message for message in alarms(caplog) if "dropped" in message]


def test_frozen_weight_changed_through_an_old_pointer_is_found_by_its_hash(tmp_path):
    job = Wide(tmp_path, frozen=True)
    erase = raw_eraser(job.model[0].weight[7, 7])
    with job.open() as run:
        erase()
        job.steps(2)
        run.wait()
        expected = job.steps(1)
    assert names(tmp_path) == ["iter_3"] and "0.weight" in th.load_weights(tmp_path / "iter_3")
    job.assert_stored("iter_3", expected)


def test_frozen_weight_that_was_resumed_with_new_values_costs_no_save(tmp_path):
    for launch in range(2):
        job = Wide(tmp_path, frozen=True)
        with job.open():
            job.model[0].weight.add_(1) if not launch else None
            job.steps(2)
    assert names(tmp_path) == ["iter_2", "iter_4"]


@pytest.mark.parametrize(("free", "expected"), [(1 << 30, ["ahead"]), (13 << 20, ["at the save"])])
def test_buffers_are_made_after_the_first_step_if_memory_is_plentiful(tmp_path, monkeypatch, free, expected):
    job, made, allocate = Wide(tmp_path), [], staging.allocate
    monkeypatch.setattr(staging, "_TOUCHED_AT_ONCE", 1 << 20)
    monkeypatch.setattr(staging, "available_bytes", lambda: free)
    monkeypatch.setattr(staging, "allocate", lambda size: (made.append(moment), allocate(size))[1])
    with job.open():
        moment = "ahead"
        job.steps(1)
        moment = "at the save"
        state = job.steps(1)
    job.assert_stored("iter_2", state)
    assert made == expected and "trainhooks-pages" not in [thread.name for thread in threading.enumerate()]


def test_moments_can_be_resized_after_a_run_that_ends_on_a_deferred_save(tmp_path):
    job = Wide(tmp_path)
    with job.open():
        job.steps(2)
        assert job.is_deferred
    assert job.moment.resize_(300, 256).fill_(1).sum() == 300 * 256
