"""A Lightning fit that is stopped after every step and every epoch ends as one that never was."""

import random
from functools import partial

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import trainhooks as th
from tests.integrations.lightning_job import Data, Launch, Module, in_pieces, ordinary, resumable
from tests.training import Augmented, StopAt, assert_same, contents, names
from trainhooks.compat.lightning.state import TrainerState


class TwoOptimizers(Module):
    """The second steps only every other batch, so a stop finds gradients that wait for it."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
            optimizer.step()
            optimizer.zero_grad()

    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        if self.current_epoch:
            self.lr_schedulers().step()

    def configure_optimizers(self):
        first = torch.optim.AdamW(self.net.backbone.parameters(), lr=0.05)
        second = torch.optim.SGD(self.net.head.parameters(), lr=0.05, momentum=0.9)
        return [first, second], [torch.optim.lr_scheduler.StepLR(first, 1, 0.5)]


class OneCycle(Module):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class TwoLoaders(Module):
    def training_step(self, batch, batch_idx):
        return super().training_step([torch.cat(parts) for parts in zip(*batch.values(), strict=True)], batch_idx)


class Stream(IterableDataset):
    def __iter__(self):
        data = Augmented()
        return (data[index] for index in torch.randperm(len(data)).tolist())


class StatefulStream(IterableDataset):
    position = 0

    def __iter__(self):
        data = Augmented()
        while self.position < len(data):
            self.position += 1
            yield data[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Growing(Data):
    def train_dataloader(self):
        return ordinary(8 + 4 * self.trainer.current_epoch)


def random_subset():
    return DataLoader(Subset(Augmented(20), random.sample(range(20), 12)), batch_size=4, shuffle=True)


def loading(loader, *arguments, **keywords):
    return partial(Data, partial(loader, *arguments, **keywords))


def scaler():
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**17, growth_interval=2))]


def early_stopping():
    return [callbacks.EarlyStopping("val/loss", min_delta=100, patience=2)]


# Each with the number of steps and epochs that it has.
FITS = {
    "ordinary loader": (8, {}),
    "resumable loader": (8, {"data": loading(resumable)}),
    "loader with a generator": (8, {"data": lambda: Data(partial(ordinary, generator=torch.Generator()))}),
    "random subset": (8, {"data": loading(random_subset)}),
    "stream": (8, {"data": loading(DataLoader, Stream(), 4)}),
    "stateful stream": (8, {"data": lambda: Data(partial(StatefulDataLoader, StatefulStream(), 4))}),
    "two loaders": (8, {"module": TwoLoaders, "data": loading(lambda: {"a": ordinary(8), "b": resumable()})}),
    "reloaded each epoch": (8, {"data": loading(random_subset), "reload_dataloaders_every_n_epochs": 1}),
    "reloaded every other epoch": (11, {"data": Growing, "reload_dataloaders_every_n_epochs": 2, "max_epochs": 3}),
    "accumulation": (8, {"data": loading(resumable, 20), "accumulate_grad_batches": 2, "val_check_interval": 3}),
    "scheduled accumulation": (7, {"callbacks": lambda: [callbacks.GradientAccumulationScheduler({1: 2})]}),
    "validation within epochs": (8, {"val_check_interval": 2, "check_val_every_n_epoch": None}),
    "validation every other epoch": (8, {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}),
    "limit_train_batches": (6, {"data": loading(ordinary, 20), "limit_train_batches": 2}),
    "max_steps within an epoch": (7, {"max_steps": 5, "max_epochs": None}),
    "max_steps at an epoch's end": (4, {"max_steps": 3, "max_epochs": None}),
    "estimated_stepping_batches": (8, {"module": OneCycle}),
    "manual optimization": (8, {"module": TwoOptimizers}),
    "gradient scaler": (8, {"plugins": scaler}),
    "weight averaging": (8, {"callbacks": lambda: [callbacks.EMAWeightAveraging(decay=0.5)]}),
    "early stopping": (6, {"callbacks": early_stopping, "max_epochs": 9, "limit_train_batches": 1}),
    "early stopping within an epoch": (11, {"callbacks": early_stopping, "val_check_interval": 2, "max_epochs": 9}),
    "early stopping before min_epochs": (
        8,
        {"callbacks": early_stopping, "min_epochs": 4, "max_epochs": 9, "limit_train_batches": 1},
    ),
}


def catalogue(directory):
    return [(item.name, item.progress, dict(item.metrics)) for item in th.list_checkpoints(directory)]


@pytest.mark.parametrize("name", FITS)
def test_fit_stopped_at_every_step_and_epoch_ends_as_an_unbroken_one(tmp_path, name):
    points, arguments = FITS[name]
    unbroken = Launch(tmp_path / "unbroken", **arguments).fit().outcome

    launch, stops = in_pieces(tmp_path / "stopped", **arguments)

    assert_same(launch.outcome, unbroken)
    assert stops == points


def test_resumed_state_waits_on_the_host_and_goes_back_to_its_device(tmp_path, monkeypatch):
    """While the state is loaded, every tensor passes for one on a device."""
    load, moved = TrainerState.load_state_dict, []

    def load_from_a_device(self, state):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "is_cpu", False)
            patch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)
            load(self, state)
        given, kept = (side["checkpoint"]["state_dict"] for side in (state, self.stored))
        moved.extend(given[name] is not kept[name] for name in given)

    monkeypatch.setattr(TrainerState, "load_state_dict", load_from_a_device)
    arguments = FITS["weight averaging"][1]
    launch, _ = in_pieces(tmp_path / "stopped", **arguments)

    assert moved and all(moved)
    assert_same(launch.outcome, Launch(tmp_path / "unbroken", **arguments).fit().outcome)


@pytest.mark.parametrize("name", ["ordinary loader", "stream", "two loaders", "accumulation", "early stopping"])
def test_callback_changes_no_result(tmp_path, name):
    class NoDrawsAtTheStart(FITS[name][1].get("module", Module)):
        def on_train_start(self): ...

        def on_train_epoch_start(self): ...

    arguments = {**FITS[name][1], "module": NoDrawsAtTheStart}

    assert_same(Launch(tmp_path, None, **arguments).fit().outcome, Launch(None, **arguments).fit().outcome)


@pytest.mark.parametrize("step", range(1, 7))
def test_fit_stopped_once_leaves_the_checkpoints_of_an_unbroken_one(tmp_path, step):
    def launch(folder, *hooks, seed=0):
        keeping = [th.CheckpointHook(), th.BestCheckpointHook("val/loss", rule="min", keep=2)]
        return Launch(tmp_path / folder, [*keeping, *hooks], data=loading(resumable), seed=seed).fit()

    unbroken = launch("unbroken").outcome
    assert launch("stopped", StopAt(step)).exit_code == 75

    # Another seed shows that nothing comes from the script's own start.
    assert_same(launch("stopped", seed=1).outcome, unbroken)
    assert [row for row in catalogue(tmp_path / "stopped") if row[0] != f"iter_{step}"] == catalogue(
        tmp_path / "unbroken"
    )


def test_persistent_workers_resume_exactly(tmp_path):
    class Steady(Data):
        def val_dataloader(self):
            return DataLoader(samples, 4, **workers)

    workers = {"num_workers": 1, "persistent_workers": True}
    samples = list(zip(Augmented(4).x, Augmented(4).y, strict=True))
    arguments = {"data": partial(Steady, partial(resumable, **workers)), "num_sanity_val_steps": 0}
    unbroken = Launch(tmp_path / "unbroken", **arguments).fit().outcome
    Launch(tmp_path / "stopped", [StopAt(4)], **arguments).fit()

    assert_same(Launch(tmp_path / "stopped", **arguments).fit().outcome, unbroken)


@pytest.mark.parametrize("name", ["ordinary loader", "max_steps within an epoch", "early stopping"])
def test_finished_fit_does_nothing_when_run_again(tmp_path, name):
    arguments = FITS[name][1]
    first = Launch(tmp_path, [th.CheckpointHook(every_epochs=None)], **arguments).fit().outcome
    before = contents(tmp_path)

    again = Launch(tmp_path, [th.CheckpointHook(every_epochs=None)], **arguments).fit().outcome

    assert_same(again, first)
    assert contents(tmp_path) == before


def test_raising_max_epochs_carries_on_as_if_it_had_been_that_high(tmp_path):
    launch = Launch(tmp_path / "raised", None, max_epochs=1).fit()
    launch.trainer.fit_loop.max_epochs = 2

    assert_same(launch.fit().outcome, Launch(tmp_path / "unbroken").fit().outcome)
    assert names(tmp_path / "raised") == ["epoch_1", "epoch_2"]


def test_another_epoch_length_is_refused_within_an_epoch_and_fine_at_its_end(tmp_path):
    Launch(tmp_path, [StopAt(2)]).fit()
    with pytest.raises(th.MismatchError, match="within an epoch of 3 batches, and an epoch now has 5"):
        Launch(tmp_path, data=loading(ordinary, 20)).fit()

    Launch(tmp_path, [StopAt(epoch=1)]).fit()
    assert Launch(tmp_path, data=loading(ordinary, 20)).fit().trainer.global_step == 8


def test_code_after_the_batches_draws_the_same_when_a_hook_has_ended_the_training(tmp_path):
    """In a plain loop, which Lightning's end of an epoch relies on."""

    class Enough(th.Hook):
        def after_step(self, context):
            context.request_stop("enough")

    def draws(folder, *hooks):
        torch.manual_seed(0)
        with th.Run(tmp_path / folder, model=torch.nn.Identity(), hooks=[Enough(), *hooks]) as run:
            for _ in run.epochs(1):
                for _ in run.batches(range(3)):
                    torch.rand(())
                    run.step_end()
                drawn = torch.rand(())
            return [drawn, torch.rand(())]

    with pytest.raises(SystemExit):
        draws("stopped", StopAt(1))

    assert_same(draws("stopped"), draws("unbroken"))


def test_override_takes_a_new_rate_and_schedule(tmp_path, caplog):
    def launch(folder, hooks, lr, length):
        class Annealed(Module):
            def configure_optimizers(self):
                optimizer = torch.optim.AdamW(self.parameters(), lr=lr)
                cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
                return [optimizer], [{"scheduler": cosine, "interval": "step"}]

        return Launch(tmp_path / folder, hooks, module=Annealed).fit().trainer.optimizers[0].param_groups[0]["lr"]

    launch("run", [StopAt(2)], 0.05, 4)
    launch("run", [StopAt(4)], 0.02, 9)
    both = [th.LoadCheckpointHook(override=("lr", "lr_scheduler"))]
    assert launch("run", both, 0.02, 9) == launch("always", both, 0.02, 9)
    assert caplog.text.count("override=") == 1
