import functools

import torch

from trainhooks.compat.bookkeeping import is_schedulers_patch


def test_only_the_step_that_a_scheduler_put_in_place_is_its_patch():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    assert not is_schedulers_patch(optimizer.step)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert is_schedulers_patch(optimizer.step)
    assert not is_schedulers_patch(functools.wraps(optimizer.step)(lambda: None))
