"""Loads into another engine than the one that was saved, and loads of weights alone."""

import contextlib
import shutil

import pytest
import torch
import torch.distributed as dist

import trainhooks as th
from tests.ranks.jobs import from_all
from tests.stacks.zero.jobs import BF16, WIDE_GRADIENTS, Job, Net, StopAt, state_of, warnings_in, weights_of
from tests.training import assert_same
from trainhooks import tools
from trainhooks.weights import load_state_dict_into_model, load_weights

SAVED = {"1": (1, WIDE_GRADIENTS), "2": (2, BF16), "3": (3, {**BF16, "zero": {"sub_group_size": 10}})}


def without_buffers(state):
    return {**state, "weights": {name: value for name, value in state["weights"].items() if "mean" not in name}}


def on_leader(action):
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def starting_from(source, **options):
    return [th.LoadCheckpointHook(resume_from=source, **options)]


@pytest.mark.ranks(2)
def test_saved_on_two_ranks(folder):
    for name, (stage, config) in SAVED.items():
        state = state_of(Job(folder / name, stage, **config).train(1).engine)
        on_leader(lambda name=name, state=state: torch.save(without_buffers(state), folder / f"{name}.pt"))
    with contextlib.suppress(SystemExit):
        Job(folder / "midway", 2, accumulation=2).train(1, [StopAt(3)])
    assert (folder / "midway" / "output").is_dir()
    after_a_step, midway = (tools.inspect(folder / name).trainer_state for name in ("2", "midway"))
    assert (after_a_step["pending_gradients"], midway["pending_gradients"]) == (False, True)
    assert midway["optimizer"] == {"lr": (0.05, 0.05), "weight_decay": (0.0, 0.01)}


@pytest.mark.ranks(3, after="test_saved_on_two_ranks")
@pytest.mark.parametrize(("saved", "resumed"), ["11", "22", "33", "13", "32"])
def test_three_ranks_get_all_the_state_under_any_stage(folder, earlier, caplog, saved, resumed):
    on_leader(lambda: shutil.copytree(earlier / saved, folder))
    stage, config = SAVED[resumed]
    job = Job(folder, stage, seed=5, **config).train(1)

    assert_same(without_buffers(state_of(job.engine)), torch.load(earlier / f"{saved}.pt"))
    assert "saved on 2 ranks and resumed on 3" in "".join(warnings_in(caplog))
    assert Job(folder, stage, **config).train(2).engine.global_steps == 6


@pytest.mark.ranks(3, after="test_saved_on_two_ranks")
def test_half_accumulated_gradients_stay_with_their_ranks(folder, earlier):
    job = Job(folder, 2, accumulation=2)
    before = weights_of(job.engine)
    with pytest.raises(th.MismatchError, match="between two optimizer steps, on 2 ranks.*load_all_state=False"):
        job.train(1, starting_from(earlier / "midway"))
    assert_same(weights_of(job.engine), before)


@pytest.mark.ranks(2)
def test_another_accumulation_begins_with_a_whole_window(folder, caplog):
    Job(folder, 2).train(1)
    assert Job(folder, 2, accumulation=2).train(2).engine.global_steps == 3 + 1
    assert "set up otherwise now" in "".join(warnings_in(caplog))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("way", ["resume_from", "initializer"])
def test_starting_weights_reach_the_master_weights(folder, stage, way):
    torch.manual_seed(7)
    weights, path = Net().state_dict(), folder.with_suffix(".pt")
    on_leader(lambda: torch.save(weights, path))
    hooks = starting_from(path, load_all_state=False)
    if way == "initializer":
        hooks = [
            th.LoadCheckpointHook(model_weight_initializer=lambda model: load_state_dict_into_model(weights, model))
        ]
    state = state_of(Job(folder, stage, **BF16).train(0, hooks).engine, keys=())

    for name, master in state["master"].items():
        assert torch.equal(state["weights"][name], weights[name].bfloat16())
        assert torch.equal(master, weights[name] if way == "resume_from" else weights[name].bfloat16().float())


@pytest.mark.ranks(2)
def test_the_best_weights_are_put_back(folder):
    job, seen = Job(folder, 3), []
    with job.open([th.BestCheckpointHook("loss", rule="min", restore_best=True)]) as run:
        for epoch in run.epochs(2):
            for batch in run.batches(job.loader):
                job.step(*batch)
                run.step_end()
            seen.append(from_all(weights_of(job.engine))[0])
            run.epoch_end({"loss": epoch})

    assert_same(weights_of(job.engine), seen[0])
    assert_same(dict(load_weights(folder / "output_best")), seen[0])


@pytest.mark.ranks(2)
def test_override_changes_the_rate_of_the_engines_optimizer(folder):
    def faster(model):
        return torch.optim.AdamW([value for value in model.parameters() if value.requires_grad], lr=rate)

    for epochs, rate in ((1, 0.04), (2, 0.08)):  # noqa: B007
        job = Job(folder, 2, optimizer=faster).train(epochs, [th.LoadCheckpointHook(override=["lr"])])
    assert job.engine.get_lr() == [0.08 / 2**3]


@pytest.mark.ranks(2)
def test_state_that_does_not_fit_is_refused_with_the_way_out(folder):
    Job(folder / "engine", 3).train(1)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(th.MismatchError, match="an engine and DeepSpeedProcessor.*load_all_state=False"):
        th.CheckpointProcessor().load_checkpoints(folder / "engine", th.TrainingState(model, optimizer))
    th.CheckpointProcessor().load_checkpoints(folder / "engine", th.TrainingState(model), load_all_state=False)
    assert_same(dict(model.state_dict()), dict(load_weights(folder / "engine")))

    th.CheckpointProcessor().save_checkpoints(th.TrainingState(model, optimizer), folder / "plain")
    with pytest.raises(th.MismatchError, match="not saved by DeepSpeedProcessor.*load_all_state=False"):
        Job(folder / "other", 3).train(1, starting_from(folder / "plain"))

    def narrow_is_frozen():
        net = Net()
        net.narrow.requires_grad_(False)
        return net

    def wider():
        net = Net()
        net.head = torch.nn.Linear(5, 3)
        return net

    with pytest.raises(th.MismatchError, match="groups or shapes that they train.*narrow"):
        Job(folder / "engine", 3, model=narrow_is_frozen).train(2)
    with pytest.raises(th.MismatchError, match="Shapes differ.*head"):
        Job(folder / "engine", 3, model=wider).train(2)
