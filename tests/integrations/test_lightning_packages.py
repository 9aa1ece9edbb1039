"""The callback with pytorch_lightning, beside lightning and without it."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl

import trainhooks as th
from tests.config.commands import python
from tests.integrations import lightning_job
from tests.training import alarms, assert_same, names

ROOT = Path(__file__).parents[2]


@pytest.fixture
def job(monkeypatch):
    """The job of the other tests, written with pytorch_lightning."""
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lightning", pl)
        return SimpleNamespace(**runpy.run_path(lightning_job.__file__))


def test_fit_stopped_everywhere_ends_as_an_unbroken_one_of_either_package(tmp_path, job, caplog):
    whole = job.Launch(tmp_path / "whole", [th.CheckpointHook()]).fit()
    resumed, stops = job.in_pieces(tmp_path / "pieces")

    assert (type(resumed.trainer), stops, alarms(caplog)) == (pl.Trainer, 8, [])
    assert_same(resumed.outcome, whole.outcome)
    assert_same(resumed.outcome, lightning_job.Launch(tmp_path / "other", [th.CheckpointHook()]).fit().outcome)


def test_its_default_checkpoint_is_removed_and_its_unsupported_callbacks_are_refused(tmp_path, job):
    launch = job.Launch(tmp_path, None, enable_checkpointing=True).fit()
    assert (launch.trainer.checkpoint_callback, names(tmp_path)) == (None, ["epoch_1", "epoch_2"])

    with pytest.raises(th.UsageError, match="StochasticWeightAveraging"):
        job.Launch(tmp_path, callbacks=lambda: [pl.callbacks.StochasticWeightAveraging(0.1)]).fit()


ALONE = """
import sys
sys.modules["lightning"] = sys.modules["pytorch_lightning"] = None
try:
    import trainhooks.integrations.lightning
except ModuleNotFoundError as error:
    print(error)
del sys.modules["pytorch_lightning"]

from trainhooks.integrations.lightning import TrainhooksCallback
import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

for epochs in (1, 2):
    trainer = pl.Trainer(max_epochs=epochs, limit_train_batches=2, logger=False, callbacks=TrainhooksCallback("run"))
    trainer.fit(BoringModel())
"""


def test_it_is_enough_alone_and_without_either_the_extras_are_named(tmp_path):
    done = python("-c", ALONE, cwd=tmp_path, PYTHONPATH=str(ROOT))

    assert done.returncode == 0, done.stdout
    assert "trainhooks[lightning]" in done.stdout
    assert names(tmp_path / "run") == ["epoch_1", "epoch_2"]
