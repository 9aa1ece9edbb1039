"""Code after step_end or epoch_end, which a resume would skip."""

import pytest
import torch

import trainhooks as th


def reset(model, optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].zero_()


def forget(model, optimizer):
    optimizer.state.clear()


def clamp(model, optimizer):
    model.weight.data.clamp_(min=0)


def swap_and_put_back(model, optimizer):
    kept = model.weight.detach().clone()
    with torch.no_grad():
        model.weight.zero_().copy_(kept)


@pytest.mark.parametrize("call", ["step_end", "epoch_end"])
@pytest.mark.parametrize(
    ("code", "named"),
    [
        (reset, "an optimizer's state"),
        (forget, "an optimizer's state"),
        (clamp, "the weights"),
        (swap_and_put_back, None),
    ],
)
def test_a_change_that_follows_a_save_is_told_once(tmp_path, caplog, monkeypatch, call, code, named):
    monkeypatch.setattr("trainhooks.run.late_code._FREE_SECONDS", float("inf"))
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    with th.Run(tmp_path / "run", model=model, optimizer=optimizer, hooks=[th.CheckpointHook(every_steps=2)]) as run:
        for _ in run.epochs(2):
            for x in run.batches(torch.ones(2, 4)):
                model(x).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                run.step_end()
                if call == "step_end":
                    code(model, optimizer)
            run.epoch_end()
            if call == "epoch_end":
                code(model, optimizer)
    told = [message.partition(" would")[0] for message in caplog.messages if message.startswith("Code after")]
    assert told == [f"Code after run.{call}() has changed {named}. A resume from the save at step 2"] * bool(named)
