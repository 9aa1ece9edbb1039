"""Loops as people really write them: each resumes exactly from every step, or is told why it cannot."""

import itertools

import pytest
import torch
from torch import nn

import trainhooks as th
from tests.training import Job, StopAt, assert_same, names


def gan(job, hooks):
    """The generator's backward pass leaves gradients on the critic, which the critic's next step uses."""
    critic = nn.Linear(2, 1)
    optimizers = {"model": job.optimizer, "critic": torch.optim.Adam(critic.parameters())}
    with job.open(hooks, optimizer=optimizers, components={"critic": critic}) as run:
        for _ in run.epochs(2):
            for x, y in run.batches(job.loader):
                for name, loss in (("critic", lambda y=y: critic(y)), ("model", lambda x=x: -critic(job.model(x)))):
                    loss().mean().backward()
                    optimizers[name].step()
                    optimizers[name].zero_grad()
                run.step_end()
    return critic.state_dict()


def zeroes_in_place_at_the_top(job, hooks):
    with job.open(hooks) as run:
        for _ in run.epochs(2):
            for x, _ in run.batches(job.loader):
                job.optimizer.zero_grad(set_to_none=False)
                (job.model.backbone if run.progress.step % 2 else job.model)(x).square().mean().backward()
                job.optimizer.step()
                run.step_end()


def loose_parameter_and_bare_tensor(job, hooks):
    temperature, total = torch.ones((), requires_grad=True), torch.zeros(())
    optimizer = torch.optim.Adam([*job.model.parameters(), temperature], lr=0.1)
    with job.open(hooks, optimizer=optimizer, lr_scheduler=None, components={"total": total}) as run:
        for _ in run.epochs(2):
            for x, y in run.batches(job.loader):
                (job.model(x) * temperature - y).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                total += temperature.detach()
                run.step_end()
    return temperature, total


def busy_top_of_the_epoch(job, hooks):
    """It draws from its own generator, resets a meter and steps the scheduler, all before the batches."""
    generator, total, means = torch.Generator().manual_seed(1), torch.zeros(()), torch.zeros(2)
    data = job.loader.dataset
    with job.open(hooks, components={"generator": generator, "total": total, "means": means}) as run:
        for epoch in run.epochs(2):
            total.zero_()
            if epoch:
                job.scheduler.step()
            for rows in run.batches(torch.randperm(12, generator=generator).split(4)):
                job.step(data.x[rows] + torch.rand(4, generator=generator), data.y[rows])
                total += job.model.head.bias.detach().sum()
                run.step_end()
            means[epoch] = total / 3
    return means, job.scheduler.state_dict()


def flushes_its_accumulation_after_the_batches(job, hooks):
    with job.open(hooks) as run:
        for _ in run.epochs(3):
            pending = False
            for x, y in run.batches(job.loader):
                (job.model(x) - y).square().mean().backward()
                if not (pending := not pending):
                    job.optimizer.step()
                    job.optimizer.zero_grad()
                    run.step_end()
            if pending:
                job.optimizer.step()
                job.optimizer.zero_grad()
                run.step_end()


def endless(job, hooks):
    with job.open(hooks) as run:

        def forever():
            while True:
                yield from run.batches(job.loader)

        for x, y in itertools.islice(forever(), 7 - run.progress.step):
            job.step(x, y)
            run.step_end()


@pytest.mark.parametrize(
    "loop",
    [
        gan,
        zeroes_in_place_at_the_top,
        loose_parameter_and_bare_tensor,
        busy_top_of_the_epoch,
        flushes_its_accumulation_after_the_batches,
        endless,
    ],
)
def test_loop_resumes_exactly_from_every_step(tmp_path, caplog, loop):
    def launch(folder, stop=None):
        job = Job(tmp_path / folder)
        return loop(job, [th.CheckpointHook(keep_last=1), StopAt(stop)]), job.weights

    expected = launch("a")
    for step in range(1, 7):
        with pytest.raises(SystemExit):
            launch("b", step)
    assert_same(launch("b"), expected)
    assert [message for message in caplog.messages if not message.startswith("Stopped by")] == []


@pytest.mark.parametrize("kind", ["chain", "generator"])
def test_loader_hidden_in_an_iterable_that_restarts_it_gets_a_warning(tmp_path, caplog, kind):
    def twice(loader):
        yield from loader
        yield from loader

    job = Job(tmp_path)
    with job.open() as run:
        list(run.batches(itertools.chain(job.loader, job.loader) if kind == "chain" else twice(job.loader)))
    assert "yield from run.batches(loader)" in caplog.text


@pytest.mark.parametrize(("where", "warned"), [("step", True), ("after step", False), ("end", True), ("after", False)])
def test_save_between_safe_points_gets_a_warning(tmp_path, caplog, where, warned):
    def place(name):
        return run.save() if name == where else None

    with Job(tmp_path).open([]) as run:
        for _ in run.epochs(1):
            for _ in run.batches([0]):
                place("step")
                run.step_end()
                place("after step")
            place("end")
            run.epoch_end()
            place("after")
    assert len(names(tmp_path)) == 1
    assert ("run.save() was called" in caplog.text) == warned


def test_save_within_a_step_counts_its_batch_as_done(tmp_path):
    with Job(tmp_path).open([]) as run:
        for _ in run.batches([0]):
            run.save()
    assert [checkpoint.progress.batch for checkpoint in th.list_checkpoints(tmp_path)] == [1]


def test_misspelt_stage_and_a_run_that_saves_nothing_get_warnings(tmp_path, caplog):
    class Mine(th.Hook):
        def on_step_end(self, context):
            context.request_save()

    Job(tmp_path).train(1, [Mine()])
    assert "Mine.on_step_end is no stage" in caplog.text and "ended without a checkpoint" in caplog.text


@pytest.mark.parametrize("changed", ["optimizer", "scheduler"])
def test_another_kind_of_optimizer_or_scheduler_is_refused(tmp_path, changed):
    Job(tmp_path).train(1)
    job = Job(tmp_path)
    if changed == "optimizer":
        job.optimizer = torch.optim.Adam(job.model.parameters())
    else:
        job.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(job.optimizer, 5)
    with pytest.raises(th.MismatchError, match="is a (AdamW|StepLR), and this one is a"):
        job.train(2)


def test_initializer_that_only_returns_weights_is_refused(tmp_path):
    load = th.LoadCheckpointHook(model_weight_initializer=lambda model: model.state_dict())
    with pytest.raises(th.UsageError, match="returned a state dict"):
        Job(tmp_path).train(1, [load])
