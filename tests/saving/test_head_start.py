"""From a run's second save on, another core copies the first weights while the capture is still under way."""

import copy
import threading
import time

import pytest
import torch
from torch import nn

import trainhooks as th
from tests.training import assert_same
from trainhooks.state.audit.audit import Audit
from trainhooks.tensors import copying


@pytest.fixture
def model():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6)))
    torch.set_num_threads(threads)


@pytest.fixture
def head_starts(monkeypatch):
    """An event for each, which is set when it ends. They are slow, so that whatever fails to wait for one shows."""
    ends, real = [], copying.copy_beside_python

    def slowly(pairs):
        ends.append(end := threading.Event())
        time.sleep(0.2)
        real(pairs)
        end.set()

    monkeypatch.setattr(copying, "copy_beside_python", slowly)
    return ends


def shift(model):
    for parameter in model.parameters():
        parameter.data.add_(1)


def assert_saves_its_moment(run, model, folder):
    shift(model)
    run.step_end()
    expected = copy.deepcopy(model.state_dict())
    run.save()
    shift(model)
    run.wait()
    assert_same(torch.load(f"{th.list_checkpoints(folder)[-1].path}.pth"), expected)


def test_each_save_holds_the_weights_of_its_own_moment(tmp_path, model, head_starts):
    with th.Run(tmp_path, model=model, hooks=[]) as run:
        for _ in range(3):
            assert_saves_its_moment(run, model, tmp_path)
    assert len(head_starts) == 2


@pytest.mark.parametrize("change", ["a new buffer", "a tie", "a thaw"])
def test_a_save_is_right_when_the_weights_no_longer_go_to_the_same_places(tmp_path, model, head_starts, change):
    processor = th.CheckpointProcessor(skip_frozen=change == "a thaw")
    model[0].requires_grad_(False)
    with th.Run(tmp_path, model=model, hooks=[], processor=processor) as run:
        for _ in range(2):
            assert_saves_its_moment(run, model, tmp_path)
        if change == "a new buffer":
            model[0].register_buffer("extra", torch.ones(5))
        elif change == "a tie":
            model[1].weight = model[0].weight
        assert_saves_its_moment(run, model, tmp_path)
    assert len(head_starts) == 2


def test_weights_that_a_state_dict_swaps_in_for_a_moment_are_not_saved(tmp_path, model, head_starts):
    class Average:
        def state_dict(self):
            own = model[0].weight.detach().clone()
            model[0].weight.data.zero_()
            time.sleep(0.4)
            model[0].weight.data.copy_(own)
            return {}

        def load_state_dict(self, state):
            pass

    with th.Run(tmp_path, model=model, hooks=[], per_rank_components={"average": Average()}) as run:
        for _ in range(2):
            assert_saves_its_moment(run, model, tmp_path)


def test_a_capture_that_fails_leaves_no_thread_reading_the_weights(tmp_path, model, head_starts, monkeypatch):
    with th.Run(tmp_path, model=model, hooks=[]) as run:
        assert_saves_its_moment(run, model, tmp_path)
        with monkeypatch.context() as patches, pytest.raises(ZeroDivisionError):
            patches.setattr(Audit, "look", lambda *_: 1 / 0)
            run.save()
        assert [end.is_set() for end in head_starts] == [True]
        assert_saves_its_moment(run, model, tmp_path)
