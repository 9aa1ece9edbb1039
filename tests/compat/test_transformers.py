"""Every private name of transformers that the adapter relies on. The tests in tests/stacks hold their meaning."""

import inspect
import re
from pathlib import Path

import pytest
from transformers import Trainer

import trainhooks
from tests.compat.test_lightning import foreign_names
from trainhooks.compat.transformers import releases
from trainhooks.compat.transformers.releases import NEWEST, OLDEST, check_release

METHODS = {
    "_run_epoch": "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval "
    "start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
    "_evaluate": "trial ignore_keys_for_eval skip_scheduler",
    "_save_checkpoint": "model trial",
    "_finalize_training": "trial num_train_samples start_time",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_issue_warnings_after_load": "load_result",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_scaler": "checkpoint",
    "_load_rng_state": "checkpoint",
}
ATTRIBUTES = (
    *("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_eval_dataloaders"),
    *("_initial_global_step", "_initial_num_input_tokens_seen"),
)
# tests/stacks/test_transformers_subclasses.py fails without these.
OF_TRL = ("_metrics", "_total_train_tokens")


@pytest.mark.parametrize("name", METHODS)
def test_the_trainer_still_has_the_method(name):
    assert list(inspect.signature(getattr(Trainer, name)).parameters) == ["self", *METHODS[name].split()]


def test_the_trainer_still_sets_the_attributes():
    source = Path(inspect.getfile(Trainer)).read_text()
    assert [name for name in ATTRIBUTES if f"self.{name} = " not in source] == []


def test_the_extra_allows_the_releases_that_attach_takes():
    allowed = f"transformers>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"
    assert f'transformers = ["{allowed}"]' in (Path(__file__).parents[2] / "pyproject.toml").read_text()


def test_an_older_release_is_refused_and_a_newer_one_is_warned_of(monkeypatch, caplog):
    check_release()
    assert caplog.text == ""
    monkeypatch.setattr(releases.transformers, "__version__", "4.57.6")
    with pytest.raises(trainhooks.UsageError, match="needs transformers 5.10 to .* and this is 4.57.6"):
        check_release()
    monkeypatch.setattr(releases.transformers, "__version__", "6.0.0.dev0")
    check_release()
    assert "this is 6.0.0.dev0" in caplog.text


def test_the_list_is_complete():
    files = Path(trainhooks.__file__).parent.glob("compat/transformers/*.py")
    used = {name for file in files for name in foreign_names(file.read_text()) if re.fullmatch(r"_[A-Za-z]\w*", name)}
    assert used == {*METHODS, *ATTRIBUTES, *OF_TRL}
