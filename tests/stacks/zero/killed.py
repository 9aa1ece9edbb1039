"""Run by torchrun. In the first launch, rank 1 gets a SIGKILL halfway through its part of the fourth step's save."""

import io
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

import trainhooks as th
from tests.stacks.zero.jobs import BF16, Job
from tests.training import assert_same
from trainhooks.integrations.deepspeed import DeepSpeedProcessor


class Dying(DeepSpeedProcessor):
    def save_trainer_state(self, trainer_state, file):
        super().save_trainer_state(trainer_state, whole := io.BytesIO())
        data = whole.getvalue()
        file.write(data[: len(data) // 2])
        if dist.get_rank() == 1 and trainer_state.get("counters", {}).get("engine", {}).get("micro_steps") == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        file.write(data[len(data) // 2 :])


def main(folder):
    dist.init_process_group("gloo")
    is_first, config = not folder.exists(), {"accumulation": 2, **BF16}
    dist.barrier()
    job = Job(folder, 3, seed=0 if is_first else 9, **config)
    job.saves = th.CheckpointHook(every_steps=1, keep_last=2)
    job.train(processor=Dying() if is_first else DeepSpeedProcessor())
    assert_same(job.outcome(), Job(None, 3, **config).train_without_a_run().outcome())
    print(f"Exact, from {Path(job.run.resumed_from).name}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
