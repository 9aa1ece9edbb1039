"""``TrainhooksCallback`` among the rest of Lightning."""

import csv
import os
import pickle
import signal
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf

import trainhooks as th
from tests.integrations.lightning_job import Data, Launch, Module, in_pieces, ordinary, quiet_trainer
from tests.training import StopAt, assert_same, flip_bit, names
from trainhooks.config import build_hooks
from trainhooks.integrations.lightning import TrainhooksCallback


class Scored(Module):
    """Validates to a score that the test has chosen for each step."""

    def __init__(self, scores):
        super().__init__()
        self.scores = scores

    def training_step(self, batch, batch_idx):
        self.log("accuracy", 0.5, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.scores.get(self.global_step, 9.0))


class During(L.Callback):
    def __init__(self, action, step=2):
        self.action, self.step = action, step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            self.action()


def best(**arguments):
    return th.BestCheckpointHook("val/loss", rule="min", **arguments)


def test_one_line_saves_each_epoch_in_place_of_lightnings_default(tmp_path):
    module = Module()
    quiet_trainer(default_root_dir=tmp_path, callbacks=[TrainhooksCallback(tmp_path / "run")]).fit(module, Data())

    assert names(tmp_path / "run") == ["epoch_1", "epoch_2"]
    assert th.list_checkpoints(tmp_path / "run")[-1].progress == th.Progress(epoch=2, step=6)
    assert_same(torch.load(tmp_path / "run/epoch_2.pth", weights_only=True), module.state_dict())
    assert not list(tmp_path.rglob("*.ckpt"))


def test_a_new_machine_carries_on_from_the_mirror(tmp_path):
    for disk, epochs in [("first", 1), ("second", 2)]:
        launch = Launch(tmp_path / disk, None, max_epochs=epochs, run={"mirror": tmp_path / "safe"})
        launch.fit()

    assert names(tmp_path / "safe") == names(tmp_path / "second") == ["epoch_1", "epoch_2"]


def test_model_checkpoint_of_the_users_own_still_saves(tmp_path):
    def own():
        return [callbacks.ModelCheckpoint(tmp_path / "own", monitor="val/loss")]

    launch, _ = in_pieces(tmp_path / "run", callbacks=own, enable_checkpointing=True)

    assert len(list(tmp_path.glob("own/*.ckpt"))) == 1
    assert launch.trainer.test(datamodule=launch.data, ckpt_path="best", verbose=False)


def test_retention_and_best_k_go_by_logged_metrics(tmp_path):
    hooks = [th.CheckpointHook(keep_last=1), best(keep=2)]
    Launch(tmp_path, hooks, module=partial(Scored, {3: 2.0, 6: 4.0, 9: 1.0}), max_epochs=5).fit()

    assert names(tmp_path) == ["epoch_1", "epoch_3", "epoch_5"]


def test_hooks_come_from_a_hydra_config(tmp_path):
    hooks = {
        "checkpoint": {"_target_": "trainhooks.CheckpointHook", "keep_last": 1},
        "best": {"_target_": "trainhooks.BestCheckpointHook", "metric_key": "val/loss", "rule": "min"},
    }
    config = OmegaConf.create({"hooks": hooks})
    Launch(tmp_path, build_hooks(config), module=partial(Scored, {3: 1.0}), max_epochs=3, run={"config": config}).fit()

    assert names(tmp_path) == ["epoch_1", "epoch_3"]


def test_score_ranks_only_the_weights_that_earned_it(tmp_path):
    hooks = [th.CheckpointHook(every_steps=1), best(keep=2)]
    module = partial(Scored, {2: 1.0, 4: 3.0, 6: 2.0})
    Launch(tmp_path, hooks, module=module, val_check_interval=2, check_val_every_n_epoch=None).fit()

    scores = {item.name: item.metrics.get("val/loss", float("nan")) for item in th.list_checkpoints(tmp_path)}
    assert {name: score for name, score in scores.items() if score == score} == {
        "iter_2": 1.0,
        "iter_4": 3.0,
        "epoch_2": 2.0,
    }


def test_best_waits_for_a_validation_that_comes_later(tmp_path):
    in_pieces(tmp_path, lambda: [best()], module=partial(Scored, {6: 1.0}), check_val_every_n_epoch=2)

    assert th.list_checkpoints(tmp_path)[-1].metrics["val/loss"] == 1.0


def test_misspelt_metric_fails_after_the_first_validation(tmp_path):
    launch = Launch(tmp_path, [th.BestCheckpointHook("val_loss")], max_epochs=9)
    with pytest.raises(th.UsageError, match="ranks 'val_loss'.*'val/loss'"):
        launch.fit()

    assert launch.trainer.current_epoch == 1


def test_validate_and_test_after_the_fit_see_the_best_weights(tmp_path):
    launch = Launch(tmp_path, [th.CheckpointHook(), best(restore_best=True)], module=partial(Scored, {3: 1.0})).fit()

    assert launch.trainer.validate(launch.module, launch.data, verbose=False)
    assert "test/loss" in launch.trainer.test(launch.module, launch.data, verbose=False)[0]
    assert_same(dict(launch.module.state_dict()), dict(th.load_weights(tmp_path / "epoch_1.pth")))
    assert names(tmp_path) == ["epoch_1", "epoch_2"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_signal_saves_and_exits_with_75(tmp_path, number):
    before = signal.getsignal(number)
    launch = Launch(tmp_path, None, callbacks=lambda: [During(partial(os.kill, os.getpid(), number))]).fit()

    assert (launch.exit_code, names(tmp_path)) == (75, ["iter_2"])
    assert not launch.trainer.received_sigterm
    assert signal.getsignal(number) == before


def test_without_a_preemption_hook_sigterm_stays_lightnings(tmp_path):
    launch = Launch(tmp_path, callbacks=lambda: [During(partial(os.kill, os.getpid(), signal.SIGTERM))]).fit()

    assert launch.trainer.received_sigterm
    assert launch.trainer.global_step == 2


def test_user_is_told_that_lightning_will_not_requeue(tmp_path, caplog):
    class OneTask(SLURMEnvironment):
        def world_size(self):
            return 1

        def global_rank(self):
            return 0

        local_rank = node_rank = global_rank

    Launch(tmp_path, None, plugins=lambda: [OneTask()], max_steps=1).fit()

    assert "Lightning would requeue" in caplog.text


def test_error_closes_the_run_and_the_same_trainer_resumes(tmp_path):
    failing = During(lambda: 1 / 0, step=5)
    launch = Launch(tmp_path / "run", None, callbacks=lambda: [failing])
    with pytest.raises(ZeroDivisionError):
        launch.fit()
    assert names(tmp_path / "run") == ["epoch_1"]

    failing.step = None
    assert_same(launch.fit().outcome, Launch(tmp_path / "unbroken").fit().outcome)


def test_damaged_checkpoint_is_passed_over(tmp_path):
    unbroken = Launch(tmp_path, None).fit().outcome
    flip_bit(tmp_path / "epoch_2_trainer_state.pth")

    assert_same(Launch(tmp_path, None).fit().outcome, unbroken)


def test_hook_can_end_the_fit_for_good(tmp_path):
    class Enough(th.Hook):
        def after_step(self, context):
            if context.progress.step == 2:
                context.request_stop("enough")

    def hooks():
        return [th.CheckpointHook(), Enough()]

    first = Launch(tmp_path / "run", hooks(), min_epochs=2).fit().outcome

    assert first["counts"][:2] == [2, 1]
    assert_same(Launch(tmp_path / "run", hooks(), min_epochs=2).fit().outcome, first)
    assert_same(in_pieces(tmp_path / "stopped", hooks, min_epochs=2)[0].outcome, first)


def test_processor_components_and_config_reach_the_run(tmp_path):
    def launch(generator, hooks):
        run = {"processor": th.SafetensorsProcessor(), "components": {"noise": generator}, "config": {"lr": 0.05}}
        Launch(tmp_path, hooks, run={**run, "background": False}).fit()

    launch(torch.Generator().manual_seed(7), {"stop": StopAt(2)})
    launch(generator := torch.Generator(), {"checkpoint": th.CheckpointHook()})

    assert generator.initial_seed() == 7
    assert (tmp_path / "epoch_2.safetensors").exists()


def test_frozen_weights_are_left_out_and_the_fit_resumes(tmp_path):
    def frozen():
        module = Module()
        module.net.backbone[0].requires_grad_(False)
        return module

    arguments = {"module": frozen, "run": {"processor": th.CheckpointProcessor(["net.backbone.0.*"])}}
    unbroken = Launch(tmp_path / "unbroken", **arguments).fit().outcome
    Launch(tmp_path / "run", [StopAt(2)], **arguments).fit()

    assert "net.backbone.0.weight" not in torch.load(tmp_path / "run/iter_2.pth", weights_only=True)
    assert_same(Launch(tmp_path / "run", None, **arguments).fit().outcome, unbroken)


def test_module_without_an_optimizer_resumes(tmp_path):
    class Counting(Module):
        def configure_optimizers(self):
            return None

    unbroken = Launch(tmp_path / "unbroken", module=Counting).fit().outcome
    Launch(tmp_path / "run", [StopAt(2)], module=Counting).fit()

    assert_same(Launch(tmp_path / "run", module=Counting).fit().outcome, unbroken)


def test_resume_from_carries_on_a_run_that_was_stopped_early(tmp_path):
    def stopping():
        return [callbacks.EarlyStopping("val/loss", min_delta=100, patience=1)]

    Launch(tmp_path / "old", None, callbacks=stopping, max_epochs=9).fit()
    hooks = [th.CheckpointHook(), th.LoadCheckpointHook(resume_from=tmp_path / "old")]
    Launch(tmp_path / "new", hooks, max_epochs=3).fit()

    assert (names(tmp_path / "old")[-1], names(tmp_path / "new")) == ("epoch_2", ["epoch_3"])


def test_lightnings_own_file_is_taken_through_resume_from_and_not_ckpt_path(tmp_path):
    old = Launch(None, callbacks=lambda: [callbacks.ModelCheckpoint(tmp_path, "old")], enable_checkpointing=True).fit()
    with pytest.raises(th.UsageError, match="resume_from"):
        Launch(tmp_path / "run").fit(ckpt_path=tmp_path / "old.ckpt")

    hooks = [th.LoadCheckpointHook(resume_from=tmp_path / "old.ckpt", load_all_state=False)]
    new = Launch(tmp_path / "run", hooks, max_epochs=0).fit()

    assert_same(new.module.state_dict(), old.module.state_dict())


def test_counts_carry_on_from_a_checkpoint_of_a_plain_loop(tmp_path):
    with th.Run(tmp_path / "old", model=Module()) as run:
        for _ in run.epochs(2):
            for _ in run.batches(range(3)):
                run.step_end()

    hooks = [th.CheckpointHook(), th.LoadCheckpointHook(resume_from=tmp_path / "old", strict=False)]
    trainer = Launch(tmp_path / "new", hooks, max_epochs=3).fit().trainer

    assert (trainer.current_epoch, trainer.global_step, names(tmp_path / "new")) == (3, 9, ["epoch_3"])


def test_progress_bar_and_logger_carry_on_within_an_epoch(tmp_path):
    def launch(*hooks):
        logger = L.pytorch.loggers.CSVLogger(tmp_path, "logs")
        Launch(tmp_path / "run", hooks, logger=logger, log_every_n_steps=1, enable_progress_bar=True).fit()
        rows = csv.DictReader((Path(logger.log_dir) / "metrics.csv").read_text().splitlines())
        return [int(row["step"]) for row in rows if row["loss_step"]]

    assert (launch(StopAt(2)), launch()) == ([0, 1], [2, 3, 4, 5])


def test_fast_dev_run_and_the_tuner_leave_the_folder_alone(tmp_path):
    class Tunable(Module):
        lr = 0.1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    Launch(tmp_path / "run", None, fast_dev_run=True).fit()
    launch = Launch(tmp_path / "run", None, module=Tunable, default_root_dir=tmp_path)
    found = Tuner(launch.trainer).lr_find(launch.module, launch.data, num_training=4, early_stop_threshold=None)

    assert len(found.results["lr"]) == 4
    assert not (tmp_path / "run").exists()
    assert launch.fit().trainer.global_step == 6
    assert names(tmp_path / "run") == ["epoch_1", "epoch_2"]


def test_validation_between_optimizer_steps_is_pointed_out_once(tmp_path, caplog):
    Launch(tmp_path, data=partial(Data, partial(ordinary, 16)), accumulate_grad_batches=2, val_check_interval=1).fit()

    assert caplog.text.count("between two optimizer steps") == 1


def test_state_that_cannot_be_stored_safely_fails_at_the_first_step(tmp_path):
    class Pickling(Module):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["tokenizer"] = object()

    launch = Launch(tmp_path, module=Pickling)
    with pytest.raises(th.UsageError, match="'tokenizer'"):
        launch.fit()

    assert launch.trainer.global_step == 1


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (callbacks.BackboneFinetuning, "BackboneFinetuning replaces"),
        (partial(callbacks.StochasticWeightAveraging, 0.1), "use WeightAveraging"),
        (partial(TrainhooksCallback, "elsewhere"), "takes one TrainhooksCallback"),
    ],
)
def test_callbacks_that_defeat_a_resume_are_refused(tmp_path, other, message):
    with pytest.raises(th.UsageError, match=message):
        Launch(tmp_path, callbacks=lambda: [other()]).fit()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hooks": [{"every_epochs": 1}]}, "build_hooks"),
        ({"hooks": th.CheckpointHook()}, "list or a mapping"),
        ({"components": {"lightning": torch.Generator()}}, "Lightning's own state"),
        ({"background": "yes"}, "true or false"),
    ],
)
def test_bad_arguments_fail_at_once(tmp_path, arguments, message):
    with pytest.raises(th.UsageError, match=message):
        TrainhooksCallback(tmp_path, **arguments)


def test_a_pickled_callback_still_saves(tmp_path):
    """``ddp_spawn`` and submitit hand the trainer to another process in this way."""
    callback = pickle.loads(pickle.dumps(TrainhooksCallback(tmp_path)))
    quiet_trainer(callbacks=[callback], max_epochs=1).fit(Module(), ordinary())
    assert [item.name for item in th.list_checkpoints(tmp_path)] == ["epoch_1"]
