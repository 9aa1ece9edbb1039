"""A tiny Ignite job that draws on every source of randomness, and keeps state in handlers of every kind."""

import copy
import random

import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import CosineAnnealingScheduler, EarlyStopping, EMAHandler, ExpStateScheduler, LRScheduler
from ignite.metrics import Average, Loss, RunningAverage
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

from tests.training import Augmented, Net, StopEverywhere, seed_everything
from trainhooks.integrations.ignite import attach


def ordinary(**arguments):
    return DataLoader(Augmented(), batch_size=4, shuffle=True, **arguments)


class Diary:
    """Notes events with a random draw, so one that is missed, repeated or out of order shows."""

    def __init__(self):
        self.entries = []

    def __call__(self, engine):
        state = engine.state
        self.entries.append([engine.last_event_name.name, state.epoch, state.iteration, random.random()])
        self.entries[-1] += [torch.rand(()).item(), dict(state.metrics)]

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = state["entries"]


class Launch:
    """One launch of the same command. Without a directory it is plain Ignite. ``extra`` may add handlers."""

    def __init__(
        self, directory, hooks=(), *, data=ordinary, extra=None, patience=9, wrap=None, lr=0.05, cycle=5, **arguments
    ):
        seed_everything(0)
        self.model, self.data, self.diary, self.exit_code = Net(), data(), Diary(), None
        self.optimizer = optimizer = torch.optim.AdamW(self.model.parameters(), lr=lr)
        trained = self.model if wrap is None else wrap(self.model)
        self.engine = engine = create_supervised_trainer(trained, optimizer, mse_loss, gradient_accumulation_steps=2)
        evaluator = create_supervised_evaluator(self.model, {"loss": Loss(mse_loss)})
        options = {"hooks": hooks, "background": False, **arguments.pop("run", {})}
        if directory is not None:
            attach(engine, directory, model=trained, optimizer=optimizer, evaluator=evaluator, **options)
        self.arguments = {"max_epochs": 2} if "max_iters" not in arguments else {}
        self.arguments |= arguments

        RunningAverage(output_transform=lambda loss: loss, alpha=0.5).attach(engine, "running")
        Average().attach(engine, "mean")
        self.ema = EMAHandler(self.model, momentum=0.2)
        self.ema.attach(engine)
        ExpStateScheduler(initial_value=0.2, gamma=0.9, param_name="ema_momentum").attach(engine, Events.EPOCH_STARTED)
        engine.add_event_handler(Events.EPOCH_STARTED, LRScheduler(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)))
        decay = CosineAnnealingScheduler(optimizer, "weight_decay", 0.1, 0.0, cycle)
        engine.add_event_handler(Events.ITERATION_STARTED, decay)
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: self.model.head.bias.data.add_(torch.rand(())))
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(DataLoader(Augmented(4), 4)))
        self.stopping = EarlyStopping(patience, lambda engine: -self.engine.state.epoch, engine)
        evaluator.add_event_handler(Events.COMPLETED, self.stopping)
        for event in ("EPOCH_STARTED", "GET_BATCH_STARTED", "DATALOADER_STOP_ITERATION", "ITERATION_COMPLETED"):
            engine.add_event_handler(Events[event], self.diary)
        engine.add_event_handler(Events.EPOCH_COMPLETED | Events.TERMINATE | Events.COMPLETED, self.diary)
        self.evaluator = evaluator
        if extra is not None:
            extra(self)

    def run(self):
        try:
            self.engine.run(self.data, **self.arguments)
        except SystemExit as stop:
            self.exit_code = stop.code
        return self

    @property
    def outcome(self):
        state = self.engine.state
        return copy.deepcopy(
            {
                "diary": self.diary.entries,
                "state": [state.epoch, state.iteration, state.epoch_length, state.ema_momentum, state.metrics],
                "weights": self.model.state_dict(),
                "ema": self.ema.ema_model.state_dict(),
                "optimizer": self.optimizer.state_dict(),
                "stopping": self.stopping.state_dict(),
            }
        )


def in_pieces(directory, hooks=list, **arguments):
    """Launch until the run ends, stopping wherever it can. Returns the last launch and the number of stops."""
    for stops in range(40):
        launch = Launch(directory, [StopEverywhere(), *hooks()], **arguments).run()
        if launch.exit_code is None:
            return launch, stops
    raise AssertionError("The engine makes no progress.")
