"""A list of pipeline stages as the model."""

from collections import OrderedDict

import pytest
from torch import nn

import trainhooks as th
from tests.training import assert_same


def stage(name):
    return nn.Sequential(OrderedDict(layers=nn.Sequential(OrderedDict({name: nn.BatchNorm1d(2).apply(scramble)}))))


def scramble(module):
    nn.init.normal_(module.weight)


@pytest.mark.parametrize(("second", "keys"), [("2", ["layers.0", "layers.2"]), ("0", ["0.layers.0", "1.layers.0"])])
def test_the_list_shows_in_the_names_only_where_they_would_clash(tmp_path, caplog, second, keys):
    saved, loaded = ([stage("0"), stage(second)] for _ in range(2))
    th.CheckpointProcessor().save_checkpoints(th.TrainingState(saved), tmp_path / "one")
    th.CheckpointProcessor().load_checkpoints(tmp_path / "one", th.TrainingState(loaded))
    assert [key for key in th.load_weights(tmp_path / "one") if "weight" in key] == [f"{key}.weight" for key in keys]
    assert_same(*([dict(part.state_dict()) for part in model] for model in (saved, loaded)))
    assert ("Several stages of this rank have 'layers.0.weight'" in caplog.text) == (second == "0")


@pytest.mark.parametrize("model", [[], [nn.Linear(1, 1), "head"]])
def test_a_list_of_anything_else_is_refused(model):
    with pytest.raises(th.UsageError, match="model must be a torch.nn.Module"):
        th.TrainingState(model)
