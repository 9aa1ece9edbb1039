"""Under torchrun: one rank's NaN takes both ranks of each trainer back, with a stop or a crash at every step."""

import os
import sys
from pathlib import Path

import torch
from ignite.engine import Engine
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from tests.rollbacks import Echo, column, history_despite_stops, values
from tests.stacks.test_transformers_rollback import build
from trainhooks.integrations import ignite, transformers

# The second rank gets the even ones.
DATA = values(6, bad=[4])


def in_ignite(folder, hooks):
    model = DistributedDataParallel(Echo())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(engine, batch):
        optimizer.zero_grad()
        (loss := model(batch)).backward()
        optimizer.step()
        return loss.detach()

    ignite.attach(engine := Engine(step), folder, model=model, optimizer=optimizer, hooks=hooks)
    engine.run(DataLoader(DATA[torch.distributed.get_rank() :: 2]), max_epochs=2)
    return model.state_dict()


def in_transformers(folder, hooks):
    transformers.attach(trainer := build(folder, DATA, eval_strategy="no", ddp_backend="gloo"), hooks=hooks)
    trainer.train()
    return trainer.model.state_dict()


def main(folder):
    torch.distributed.init_process_group("gloo")
    for launch in (in_ignite, in_transformers):
        history = history_despite_stops(launch, folder / launch.__name__, watch="loss")
        (folder / f"{launch.__name__}_{os.environ['RANK']}").write_text(str(column(history, "loss")))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
