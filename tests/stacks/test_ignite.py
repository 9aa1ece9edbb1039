import collections
import os
import random
import signal

import pytest
import torch
from ignite.engine import DeterministicEngine, Engine, Events
from ignite.handlers import Checkpoint, DiskSaver
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import trainhooks as th
from tests.stacks.ignite_job import Launch, in_pieces, ordinary
from tests.training import Augmented, Net, StopAt, alarms, assert_same, contents, names
from trainhooks.integrations.ignite import attach


class Stream(IterableDataset):
    def __iter__(self):
        data = Augmented()
        return (data[index] for index in torch.randperm(12).tolist())


def on(event, action):
    return lambda job: job.engine.add_event_handler(event, lambda: action(job))


SETS_EPOCH = on(Events.EPOCH_STARTED, lambda job: job.data.sampler.set_epoch(job.engine.state.epoch))
JOBS = {
    "ordinary": {},
    "workers": {"data": lambda: ordinary(num_workers=1)},
    "resumable": {"data": lambda: th.ResumableLoader(Augmented(), 4, shuffle=True)},
    "a generator that is seeded in each epoch": {
        "data": lambda: ordinary(generator=torch.Generator()),
        "extra": on(Events.EPOCH_STARTED, lambda job: job.data.generator.manual_seed(job.engine.state.epoch)),
    },
    "no length": {"data": lambda: DataLoader(Stream(), 4), "max_epochs": 3},
    "epochs shorter than a pass": {
        "data": lambda: DataLoader(Augmented(), 4, sampler=DistributedSampler(Augmented(), 1, 0)),
        "extra": SETS_EPOCH,
        "epoch_length": 2,
        "max_epochs": 4,
    },
    "epochs longer than a pass": {"epoch_length": 4},
    "max_iters": {"max_iters": 5},
    "early stopping": {"patience": 2, "max_epochs": 9},
    "terminate": {"extra": on(Events.ITERATION_COMPLETED(once=4), lambda job: job.engine.terminate())},
    "terminate at the last step": {"extra": on(Events.ITERATION_COMPLETED(once=3), lambda job: job.engine.terminate())},
    "terminate_epoch": {"extra": on(Events.ITERATION_COMPLETED(once=2), lambda job: job.engine.terminate_epoch())},
    "terminate_epoch without its end": {
        "extra": on(Events.ITERATION_COMPLETED(once=2), lambda job: job.engine.terminate_epoch(True))
    },
}


@pytest.mark.parametrize("name", JOBS)
def test_attached_and_stopped_everywhere_an_engine_ends_as_a_plain_one(tmp_path, caplog, name):
    plain = Launch(None, **JOBS[name]).run()
    assert_same(Launch(tmp_path / "whole", [th.CheckpointHook()], **JOBS[name]).run().outcome, plain.outcome)

    resumed, stops = in_pieces(tmp_path / "pieces", **JOBS[name])

    assert stops >= plain.engine.state.iteration
    assert_same(resumed.outcome, plain.outcome)
    assert alarms(caplog) == []


def test_engine_without_data_resumes(tmp_path):
    def launch(folder, *hooks):
        random.seed(0)
        engine = Engine(lambda engine, batch: engine.state.draws.append(random.random()))
        engine.state.draws = []
        attach(engine, tmp_path / folder, model=Net(), hooks=[th.CheckpointHook(), *hooks])
        return engine.run(max_epochs=2, epoch_length=2).draws

    for step in (1, 2, 3):
        with pytest.raises(SystemExit):
            launch("pieces", StopAt(step))
    assert launch("pieces") == launch("whole")


@pytest.mark.parametrize(("short", "long"), [({"max_epochs": 1}, {}), ({"max_iters": 2}, {"max_iters": 5})])
def test_finished_run_changes_no_file_and_carries_on_when_given_more(tmp_path, short, long):
    Launch(tmp_path, None, **short).run()
    before = contents(tmp_path)
    Launch(tmp_path, None, **short).run()
    assert contents(tmp_path) == before

    assert_same(Launch(tmp_path, None, **long).run().outcome["weights"], Launch(None, **long).run().outcome["weights"])


def test_resume_from_the_end_of_an_epoch_loads_no_finished_batch(tmp_path):
    loaded = []

    def collate(samples):
        loaded.append(samples)
        return torch.utils.data.default_collate(samples)

    def counting():
        return ordinary(collate_fn=collate)

    Launch(tmp_path, None, data=counting, max_epochs=1).run()
    Launch(tmp_path, None, data=counting).run()
    assert len(loaded) == 6


def test_validation_scores_the_checkpoint_that_it_measured(tmp_path):
    scores = {}

    def validate_within_epochs(job):
        job.engine.add_event_handler(Events.ITERATION_COMPLETED(once=4), lambda: job.evaluator.run(ordinary()))

        @job.evaluator.on(Events.COMPLETED)
        def note(evaluator):
            scores[job.engine.state.iteration] = evaluator.state.metrics["loss"]

    in_pieces(tmp_path, lambda: [th.BestCheckpointHook("val/loss", "min", keep=9)], extra=validate_within_epochs)

    scored = {item.name: item.metrics for item in th.list_checkpoints(tmp_path) if "val/loss" in item.metrics}
    assert {name: metrics["val/loss"] for name, metrics in scored.items()} == {
        "epoch_1": scores[3],
        "iter_4": scores[4],
        "epoch_2": scores[6],
    }
    assert "train/mean" in scored["epoch_1"]


def test_sigterm_saves_and_exits_though_a_handler_swallows_errors(tmp_path):
    def extra(job):
        job.engine.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: os.kill(os.getpid(), signal.SIGTERM))
        job.engine.add_event_handler(Events.EXCEPTION_RAISED, lambda engine, error: None)

    assert Launch(tmp_path, None, extra=extra).run().exit_code == 75
    assert names(tmp_path) == ["iter_2"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_swallowed_error_that_ends_the_engine_saves_nothing_more(tmp_path):
    def extra(job):
        job.engine.add_event_handler(Events.EPOCH_COMPLETED(once=2), lambda: 1 / 0)
        job.engine.add_event_handler(Events.EXCEPTION_RAISED, lambda engine, error: None)

    Launch(tmp_path, None, extra=extra).run()
    assert names(tmp_path) == ["epoch_1"]


def test_a_hook_ends_the_engine_for_good_and_resume_from_trains_on(tmp_path):
    class Enough(th.Hook):
        def after_step(self, context):
            context.request_stop("enough")

    assert [Launch(tmp_path / "a", [Enough()]).run().engine.state.iteration for _ in range(2)] == [1, 1]
    Launch(tmp_path / "b", None, **JOBS["terminate"]).run()
    for source in "ab":
        job = Launch(tmp_path / f"after {source}", [th.LoadCheckpointHook(resume_from=tmp_path / source)]).run()
        assert_same(job.outcome["weights"], Launch(None).run().outcome["weights"])


def test_validation_loader_that_keeps_random_state_is_named_once(tmp_path, caplog):
    validation = ordinary(generator=torch.Generator())
    Launch(tmp_path, None, extra=on(Events.EPOCH_COMPLETED, lambda job: job.evaluator.run(validation))).run()
    assert ["evaluator's loader" in message for message in alarms(caplog)] == [True]


def test_scaler_and_ignites_own_checkpoints_carry_on_and_completed_sees_the_last_checkpoint(tmp_path, caplog):
    newest = []

    def extra(job):
        scaler = job.engine.state.scaler = torch.amp.GradScaler("cpu", init_scale=1, growth_interval=2)
        weight = torch.ones((), requires_grad=True)

        @job.engine.on(Events.ITERATION_COMPLETED)
        def scaled_step():
            scaler.scale(weight * 0).backward()
            scaler.step(torch.optim.SGD([weight]))
            scaler.update()

        theirs = Checkpoint({"net": job.model}, DiskSaver(tmp_path / "theirs", require_empty=False))
        job.engine.add_event_handler(Events.ITERATION_COMPLETED, theirs)
        job.engine.add_event_handler(Events.COMPLETED, lambda: newest.append(names(tmp_path / "run")[-1]))

    resumed, _ = in_pieces(tmp_path / "run", extra=extra)

    assert (resumed.engine.state.scaler.get_scale(), newest, alarms(caplog)) == (8, ["epoch_2"], [])
    assert os.listdir(tmp_path / "theirs") == ["net_6.pt"]


def test_another_epoch_length_is_refused(tmp_path):
    Launch(tmp_path, [StopAt(2)]).run()
    with pytest.raises(th.MismatchError, match="epoch_length=3"):
        Launch(tmp_path, epoch_length=2).run()


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        (on(Events.EPOCH_STARTED, lambda job: job.engine.set_data(ordinary())), "set_data"),
        (on(Events.ITERATION_COMPLETED, lambda job: job.engine.interrupt()), "interrupt"),
        (lambda job: job.engine.load_state_dict({"epoch": 1, "epoch_length": 3, "max_epochs": 2}), "did not write"),
        (lambda job: attach(job.engine, "again", model=job.model), "attach once"),
        (lambda job: attach(DeterministicEngine(lambda *_: None), "run", model=job.model), "DeterministicEngine"),
        (lambda job: attach(job.model, "run", model=job.model), "Engine"),
        (lambda job: attach(job.evaluator, "run", model=job.model, components={"ignite": job.model}), "'ignite'"),
        (lambda job: attach(job.evaluator, "run", model=job.model, hooks=[print]), "trainhooks.Hook"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_could_not_resume_is_refused_by_name(tmp_path, extra, named):
    with pytest.raises(th.UsageError, match=named):
        Launch(tmp_path, None, extra=extra).run()
    assert names(tmp_path) == []


def test_handlers_and_state_without_a_state_dict_resume(tmp_path, caplog):
    class Counter:
        calls = 0

        def __call__(self, engine):
            self.calls += 1

    def launch(folder, epochs):
        engine, counter = Engine(lambda engine, _: engine.state.recent.append(engine.state.dice.random())), Counter()
        engine.state.recent, engine.state.dice = collections.deque(maxlen=4), random.Random(0)
        engine.add_event_handler(Events.ITERATION_COMPLETED, counter)
        attach(engine, folder, model=Net())
        engine.run([0, 1, 2], max_epochs=epochs)
        return counter.calls, engine.state.recent

    launch(tmp_path / "stopped", 1)
    assert launch(tmp_path / "stopped", 2) == launch(tmp_path / "unbroken", 2) and not alarms(caplog)
