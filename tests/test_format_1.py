"""Run folders that the first release wrote. Every later version must resume them exactly, so never make them again."""

import json
import random
import shutil
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import trainhooks as th
from tests.training import StopAt, names, seed_everything

FIXTURES = Path(__file__).parent / "data" / "format_1"
CASES = {
    "default": (th.CheckpointProcessor, (), DataLoader),
    "safetensors": (th.SafetensorsProcessor, (), th.ResumableLoader),
    # Written from an FSDP2 model, so that it holds sharded tensors.
    "sharded": (th.ShardedProcessor, ["frozen"], DataLoader),
}
# What an unbroken run ended with. The job adds and halves whole numbers, so no machine rounds differently.
EXPECTED = {
    "default": [-236.0859375, -277.4453125, -73.390625],
    "safetensors": [-250.078125, -496.5546875, -262.2421875],
    "sharded": [-236.0859375, -277.4453125, -73.390625],
}


class Samples:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return (torch.randint(8, (3,)) + index + random.randrange(8) + np.random.randint(8)).double()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = self.tied = nn.Parameter(torch.randint(8, (3,)).double())
        self.frozen = nn.Parameter(torch.arange(3).double(), requires_grad=False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.calls += 1
        return ((x + self.frozen + self.calls) * torch.randint(2, (3,)) * self.tied).sum()


class History(th.Hook):
    def __init__(self):
        self.recent, self.total = deque(maxlen=2), np.zeros(1)

    def after_step(self, context):
        self.recent.append(random.randrange(8))
        self.total += sum(self.recent)

    def state_dict(self):
        return {"recent": self.recent, "total": self.total}

    def load_state_dict(self, state):
        self.recent, self.total = state["recent"], state["total"]


def train(case, directory, seed, stop=None, wrap=lambda model: model, more=(), mirror=None, keep_last=1):
    seed_everything(seed)
    processor, skipped, loader_type = CASES[case]
    model, history, noise = wrap(Model()), History(), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.SGD([model.weight], lr=0.5, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)
    loader = loader_type(Samples(), batch_size=2, shuffle=True)
    hooks = [th.CheckpointHook(keep_last=keep_last), th.BestCheckpointHook("score"), history, StopAt(stop), *more]
    objects = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler, "components": {"noise": noise}}
    options = {"processor": processor(skipped), "config": {"case": case}, "mirror": mirror}
    with th.Run(directory, hooks=hooks, **options, **objects) as run:
        for epoch in run.epochs(3):
            for x in run.batches(loader):
                model(x + history.total[0] + torch.randint(8, (), generator=noise)).backward()
                # Every other step leaves its gradient pending.
                if run.progress.batch % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                run.step_end()
            scheduler.step()
            run.epoch_end({"score": -epoch})
    return model.weight.tolist()


@pytest.mark.parametrize("case", CASES)
def test_format_1_resumes_exactly(tmp_path, case):
    folder = shutil.copytree(FIXTURES / case, tmp_path / "run")
    assert names(folder) == ["epoch_1", "iter_7"]
    assert train(case, folder, seed=1) == EXPECTED[case]
    assert names(folder) == ["epoch_1", "epoch_3"]
    versions = [json.loads((folder / f"{name}.json").read_text())["format_version"] for name in names(folder)]
    assert versions == [1, 2]
    assert th.load_weights(folder / "output")["tied"].tolist() == EXPECTED[case]
    assert th.load_weights(folder / "output_best")["calls"] == 4


@pytest.mark.parametrize("case", CASES)
def test_format_1_goes_through_a_mirror_to_a_new_machine(tmp_path, case):
    safe = tmp_path / "safe"
    with pytest.raises(SystemExit):
        train(case, shutil.copytree(FIXTURES / case, tmp_path / "first"), seed=1, stop=9, mirror=safe)
    assert train(case, tmp_path / "second", seed=2, mirror=safe) == EXPECTED[case]
    assert names(safe) == ["epoch_1", "epoch_3"]
    assert th.load_weights(safe / "output_best")["calls"] == 4


def test_a_new_machine_prunes_the_format_1_checkpoints_that_only_the_mirror_has(tmp_path):
    safe = shutil.copytree(FIXTURES / "default", tmp_path / "safe")
    with pytest.raises(SystemExit):
        train("default", tmp_path / "first", seed=1, stop=9, mirror=safe, keep_last=3)
    assert "iter_7" in names(safe)
    assert train("default", tmp_path / "second", seed=2, mirror=safe, keep_last=2) == EXPECTED["default"]
    assert names(safe) == ["epoch_1", "iter_9", "epoch_3"]


@pytest.mark.parametrize("case", CASES)
def test_a_fork_inherits_the_best_of_a_format_1_folder(tmp_path, case, caplog):
    start = th.LoadCheckpointHook(resume_from=shutil.copytree(FIXTURES / case, tmp_path / "old"))
    assert train(case, tmp_path / "fork", seed=1, more=[start]) == EXPECTED[case]
    assert names(tmp_path / "fork") == ["inherited_epoch_1", "epoch_3"]
    assert th.load_weights(tmp_path / "fork/output_best")["calls"] == 4
    assert th.load_weights(tmp_path / "fork/inherited_epoch_1")["calls"] == 4
    assert "override" not in caplog.text


def test_copy_in_a_format_1_folder_is_not_pruned(tmp_path):
    folder = shutil.copytree(FIXTURES / "default", tmp_path / "run", ignore=shutil.ignore_patterns(".*"))
    for file in list(folder.glob("iter_7*")):
        shutil.copy(file, folder / file.name.replace("iter_7", "iter_7-0131"))
    assert train("default", folder, seed=1) == EXPECTED["default"]
    assert names(folder) == ["epoch_1", "iter_7-0131", "epoch_3"]


def test_folders_of_one_format_leave_copies_of_the_other_alone(tmp_path):
    old, new = shutil.copytree(FIXTURES / "default", tmp_path / "old"), tmp_path / "new"
    with pytest.raises(SystemExit):
        train("default", new, seed=0, stop=10)
    for source, target, name in ((old, new, "iter_7"), (new, old, "iter_10")):
        for file in source.glob(f"{name}[._]*"):
            shutil.copy(file, target)
    assert [train("default", folder, seed=1) for folder in (old, new)] == [EXPECTED["default"]] * 2
    assert (names(old), names(new)) == (["epoch_1", "iter_10", "epoch_3"], ["epoch_1", "iter_7", "epoch_3"])


@pytest.mark.parametrize("case", CASES)
def test_unbroken_run_still_ends_the_same(tmp_path, case):
    assert train(case, tmp_path, seed=0) == EXPECTED[case]
