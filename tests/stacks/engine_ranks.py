"""Under torchrun: both engines with DDP, plain and then stopped at every step."""

import os
import sys
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from tests.stacks import ignite_job, mmengine_job
from tests.training import Augmented, assert_same


def shard():
    return DataLoader(Augmented(), 2, sampler=DistributedSampler(Augmented()))


def main(folder):
    torch.distributed.init_process_group("gloo")
    job = {"data": shard, "wrap": DistributedDataParallel, "run": {"audit": "error"}}
    resumed, stops = ignite_job.in_pieces(folder / "ignite", **job)
    assert_same(resumed.outcome, ignite_job.Launch(None, **job).run().outcome)
    counts = [stops]
    for name, loop in (("epochs", {**mmengine_job.EPOCHS, "max_epochs": 2}), ("iterations", mmengine_job.ITERATIONS)):
        job = {"loop": loop, "train_dataloader": mmengine_job.loader(size=24), "launcher": "pytorch"}
        job |= {"model": mmengine_job.parallel_model, "run": {"audit": "error"}}
        resumed, stops = mmengine_job.in_pieces(folder / name, **job)
        assert_same(resumed.outcome, mmengine_job.Launch(folder / "plain", False, **job).train().outcome)
        counts.append(stops)
    (folder / f"rank_{os.environ['RANK']}").write_text(str(counts))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
