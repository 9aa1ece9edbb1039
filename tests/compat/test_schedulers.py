import pytest
import torch
from accelerate.scheduler import AcceleratedScheduler
from torch.optim import lr_scheduler as lrs

from tests.run.test_override import SCHEDULES
from trainhooks.compat import schedulers


@pytest.fixture
def optimizer():
    return torch.optim.AdamW([torch.zeros(1, requires_grad=True)])


@pytest.mark.parametrize(("kind", "parts"), [("cosine", 1), ("one_cycle", 1), ("sequential", 3), ("chained", 3)])
def test_a_state_tells_how_often_its_scheduler_has_stepped(optimizer, kind, parts):
    scheduler = SCHEDULES[kind](optimizer, 0.1, 8)
    for _ in range(5):
        optimizer.step()
        schedulers.stepper(schedulers.inner(AcceleratedScheduler(scheduler, optimizer)))()
    assert schedulers.position(scheduler.state_dict()) == 5
    assert len(list(schedulers.with_parts(scheduler))) == parts


def test_a_scheduler_that_needs_a_metric_has_no_stepper(optimizer):
    assert schedulers.stepper(lrs.ReduceLROnPlateau(optimizer)) is None
