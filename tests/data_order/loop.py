"""A loop that drives a DataCursor as Run does, and can be resumed from any of its saves."""

import io

import torch

from tests.data_order.loaders import noise, seed_all
from trainhooks.data import random_state
from trainhooks.data.cursor import DataCursor
from trainhooks.formats import plain


def stored(state):
    file = io.BytesIO()
    torch.save(plain.encode(state, "state"), file)
    file.seek(0)
    return plain.decode(torch.load(file, weights_only=True))


class Loop:
    def __init__(self, save=None):
        self.cursor, self.log, self.saves = DataCursor(), [], []
        self.epoch, self.epoch_random, self.resumed = 0, None, save

    def load(self):
        if save := self.resumed and stored(self.resumed):
            self.epoch, self.log = save["epoch"], list(save["log"])
            self.cursor.load_state_dict(save["cursor"])
            rewind = save["epoch_random"] and self.cursor.resumes_mid_epoch
            random_state.restore(save["epoch_random"] if rewind else save["random"])

    def epochs(self, count):
        self.load()
        while self.epoch < count:
            self.epoch_random = random_state.capture()
            yield self.epoch
            self.log.append(noise())
            self.cursor.end_epoch()
            self.epoch += 1
            self.save()

    def batches(self, loader):
        return self.cursor.iterate(loader, self.epoch)

    def step(self, *seen):
        self.log.append([*(item.tolist() if torch.is_tensor(item) else item for item in seen), noise()])
        self.save()

    def save(self):
        if self.resumed and len(self.saves) == 2:
            return  # No test goes on from the later saves of a resumed job.
        state = {"epoch": self.epoch, "log": self.log, "epoch_random": self.epoch_random}
        state |= {"cursor": self.cursor.state_dict(), "random": random_state.capture()}
        # Going through a file takes far longer than a step, so only a save that is resumed from does.
        self.saves.append(plain.decode(plain.map_tensors(plain.encode(state, "state"), torch.clone)))


def play(script, save=None):
    seed_all(0)
    loop = Loop(save)
    script(loop)
    return loop


def inexact_saves(script, only=None):
    """Return the numbers of the saves from which the script does not go on as it did unbroken."""
    unbroken = play(script)
    assert len(unbroken.saves) > 2
    numbers = only or range(len(unbroken.saves))
    return [number for number in numbers if play(script, unbroken.saves[number]).log != unbroken.log]


def stopped_again_and_again(script):
    """Return the log of a job that is resumed from each launch's first save."""
    loop = play(script)
    while len(loop.saves) > 1:
        loop = play(script, loop.saves[0])
    return loop.log


def plain_script(make_loader, epochs=3):
    def script(loop):
        loader = make_loader()
        for _ in loop.epochs(epochs):
            before = noise()
            for batch in loop.batches(loader):
                loop.step(batch, before, getattr(loader, "end_of_dataloader", None))

    return script


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("trainhooks")]
