"""A trainer that signals its whole job at each stage, and reports how far it got."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

from torch.utils.data import DataLoader

from trainhooks.compat.loader_workers import shielded_workers

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)


def signal_everything():
    for number in SIGNALS:
        os.killpg(0, number)
        for child in multiprocessing.active_children():
            os.kill(child.pid, number)


def count_under_signals(loader):
    batches = iter(loader)
    signal_everything()  # while the workers are starting
    count = 0
    for count, _ in enumerate(batches, 1):
        if count % 5 == 1:
            signal_everything()
            time.sleep(0.02)
    return count


def main():
    from torchdata.stateful_dataloader import StatefulDataLoader

    from trainhooks.data.resumable import ResumableLoader

    assert os.getpgid(0) == os.getpid()
    received = set()
    for number in SIGNALS:
        signal.signal(number, lambda number, _: received.add(number))
    with shielded_workers(SIGNALS, signalled=lambda: bool(received)):
        other = subprocess.Popen(["sleep", "60"])
        persistent = DataLoader(range(12), num_workers=2, persistent_workers=True)
        loaders = [
            DataLoader(range(12), num_workers=2),
            StatefulDataLoader(range(12), num_workers=2),
            ResumableLoader(range(12), num_workers=2),
            persistent,
            DataLoader(range(12), num_workers=1, multiprocessing_context="spawn"),
        ]
        print([count_under_signals(loader) for loader in loaders], other.wait())
        unfinished = iter(DataLoader(range(12), num_workers=2))
        next(unfinished)
        print(*(child.pid for child in multiprocessing.active_children()))
        sys.exit(75)


if __name__ == "__main__":
    main()
