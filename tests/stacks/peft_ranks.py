"""Under torchrun: tune, stop and resume in each layout, and leave the live model's last logits beside each run."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import trainhooks as th
from tests.stacks.peft_job import adapted, lora, tune
from trainhooks.integrations.peft import PeftProcessor


class ShardedPeft(PeftProcessor, th.ShardedProcessor):
    pass


def sharded(model):
    fully_shard(model.get_base_model().transformer.h[0])
    return fully_shard(model)


root = Path(sys.argv[1])
dist.init_process_group("gloo")
for name, wrap, kind in [
    ("ddp", torch.nn.parallel.DistributedDataParallel, PeftProcessor),
    ("gathered", sharded, PeftProcessor),
    ("sharded", sharded, ShardedPeft),
]:
    for stop in (3, None):
        model = wrap(adapted(root / "base", lora(modules_to_save=["ln_f"])))
        seen = tune(root / name, model, stop=stop, processor=kind())
    if dist.get_rank() == 0:
        torch.save(seen, root / f"{name}.pth")
dist.destroy_process_group()
