"""Run by torchrun: jobs on two ranks, each stopped at every step by a signal to one rank alone."""

import functools
import gc
import sys
from pathlib import Path

import torch.distributed as dist
from transformers import EarlyStoppingCallback

from tests.stacks import trainer_job
from tests.stacks.trainer_job import Stream, Tokens, assert_exact_at_every_stop, outcome, trainer_for, until_done
from tests.training import assert_same

BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
JOBS = {
    "map": {"data": lambda: Tokens(10, noise=True), "gradient_accumulation_steps": 2, **BEST},
    "stream": {"data": lambda: Stream(12), "max_steps": 5, "callbacks": [lambda: EarlyStoppingCallback(5)], **BEST},
}


def main(folder):
    gc.freeze()  # As in tests/speed.py.
    build = functools.partial(trainer_for, ddp_backend="gloo")
    assert build(folder).args.world_size == 2
    if dist.get_rank() == 0:
        trainer_job.Preempt.on_step_end = trainer_job.Preempt.on_epoch_end = lambda *_, **__: None
    for name, settings in JOBS.items():
        assert_exact_at_every_stop(functools.partial(build, **settings), folder / name)

    inherited = functools.partial(build, folder / "inherited", data=lambda: Tokens(10), lr_scheduler_type="constant")
    expected = trainer_job.trained(inherited(max_steps=5, save_strategy="no"))
    inherited(max_steps=2).train()
    assert_same(outcome(until_done(lambda: inherited(max_steps=5))[0])["weights"], expected["weights"])
    (folder / f"rank_{dist.get_rank()}_is_done").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
