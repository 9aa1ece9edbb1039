import pytest
import torch

import trainhooks as th
from tests.state.jobs import Job, assert_exact, warnings_in


class Scheduled(Job):
    def __init__(self, given):
        super().__init__()
        self.own = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 / (step + 1))
        self.components |= {"schedule": self.own} if given == "component" else {}
        self.model.schedule = self.own if given == "attribute" else None

    def at_bottom(self):
        self.own.step()


def test_a_scheduler_that_the_run_was_not_given_is_told_of_in_the_first_launch(tmp_path, caplog):
    Scheduled(None).train(tmp_path)
    (said,) = warnings_in(caplog)
    assert "optimizer has a scheduler that was not given to Run" in said


@pytest.mark.parametrize("given", ["component", "attribute"])
def test_a_scheduler_that_is_saved_in_another_way_hears_nothing(tmp_path, caplog, given):
    assert_exact(lambda: Scheduled(given), tmp_path, caplog)


@pytest.mark.parametrize("momentum", [0.9, 0])
def test_optimizer_and_scheduler_that_are_built_within_the_block_are_told_of(tmp_path, caplog, momentum):
    model = torch.nn.Linear(1, 1)
    given = torch.optim.SGD([model.bias], 0.1)
    with th.Run(tmp_path, model=model, optimizer=given) as run:
        stray, schedule = torch.optim.SGD([model.weight], 0.1, momentum), torch.optim.lr_scheduler.StepLR(given, 1)
        for _ in range(2):
            model(torch.ones(1)).backward()
            for part in (stray, given, schedule):
                part.step()
            run.step_end()
    said = [message[:25] for message in warnings_in(caplog)]
    assert said == ["An optimizer of class SGD"] * bool(momentum) + ["optimizer has a scheduler"]
