"""SIGKILL real training processes at random moments, until each job has ended with the bits of an unbroken one."""

import collections
import logging
import os
import random
import select
import shutil
import signal
import sys
import time
import traceback

import torch
import torch.distributed as dist

import trainhooks as th
from tests.durability.stamped import PROCESSORS, files_below
from tests.training import Job, assert_same, names
from trainhooks.folder.catalogue import read_record
from trainhooks.folder.verify import verify
from trainhooks.saving import deferral

SCORES = [0.2, 0.9, 0.4]
# The processor, whether it saves in the background, and the ranks: each value in three jobs, each combination in 12.
SETUPS = [(list(PROCESSORS)[n % 3], n % 4 < 2, 1 + n % 2) for n in range(12)]
_PATIENCE = 240


class Reporter(th.Hook):
    """Tells the parent, unbuffered, what the user has been told."""

    def __init__(self, pipe):
        self.pipe = pipe

    def say(self, context, word):
        if context.rank == 0:
            os.write(self.pipe, f"{word} {context.progress.step}\n".encode())

    def before_run(self, context):
        self.say(context, "began")

    def after_load(self, context):
        self.say(context, "resumed")

    def before_epoch(self, context):
        self.say(context, "trains")

    def after_save(self, context, checkpoint):
        if context.rank == 0:
            os.write(self.pipe, f"saved {checkpoint.progress.step}\n".encode())


class SavingTwice(Job):
    def train_through(self, hooks, **arguments):
        with self.open(hooks, **arguments) as run:
            for epoch in run.epochs(len(SCORES)):
                for x, y in run.batches(self.loader):
                    self.step(x, y)
                    run.step_end()
                    if run.progress.step % 4 == 0:
                        run.save()  # The name that this step has just been saved under.
                self.scheduler.step()
                run.epoch_end({"score": SCORES[epoch]})


def _train(directory, setup, rank, rendezvous, pipe):
    processor, background, ranks = setup
    deferral._LEAST_BYTES = 8  # So that this small job's saves by steps are deferred, as a large one's are.
    job = SavingTwice(directory / "run", seed=rank)
    if ranks > 1:
        dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=ranks)
        job.model = torch.nn.parallel.DistributedDataParallel(job.model)
    hooks = [Reporter(pipe), th.CheckpointHook(every_steps=1, keep_last=1), th.BestCheckpointHook("score")]
    job.train_through(hooks, processor=PROCESSORS[processor](), background=background)
    state = [job.weights, job.optimizer.state_dict(), torch.get_rng_state()]
    torch.save(state, directory / f"end_{rank}.pt")


class Killer:
    def __init__(self, scratch, seed):
        self.scratch, self.random, self.counts = scratch, random.Random(seed), collections.Counter()
        self._unbroken, self._launches = {}, 0
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        # Children are forked from this process, so that whatever it has imported costs them nothing.
        logging.getLogger("trainhooks").addHandler(logging.NullHandler())
        Job(scratch / "warm").train(1, processor=th.ShardedProcessor()).train(1, processor=th.ShardedProcessor())
        shutil.rmtree(scratch / "warm")

    def run(self, kills, per_job):
        for number in range(kills * 10):
            if self.counts["kills"] < kills:
                self._job(SETUPS[number % len(SETUPS)], min(per_job, kills - self.counts["kills"]))
                print(f"{self.counts['kills']} of {kills} kills survived", file=sys.stderr)
        assert self.counts["kills"] == kills, "the jobs kept ending before they could be killed"

    def _job(self, setup, kills):
        if setup not in self._unbroken:
            began = time.monotonic()
            self._launch(self.scratch / "unbroken", setup, None)
            self._unbroken[setup] = time.monotonic() - began, _ending(self.scratch / "unbroken", setup)
        seconds, expected = self._unbroken[setup]
        directory, reported = self.scratch / "killed", 0
        for left in range(kills, -1, -1):
            delay = self.random.uniform(0, 1.5 * seconds / max(kills, 3))
            said, killed = self._launch(directory, setup, delay if left else None)
            for word, step in said:
                if word in ("resumed", "trains"):
                    assert step >= reported, f"{setup}: step {reported} was saved, and a later launch is at {step}"
                if word in ("resumed", "saved"):
                    reported = max(reported, step)
            if not killed:
                break
            self._inspect(directory / "run", setup, reported)
        assert_same(_ending(directory, setup), expected)
        self.counts["jobs that ended with the same bits"] += 1

    def _inspect(self, run, setup, reported):
        found = th.list_checkpoints(run)
        for checkpoint in found:
            verify(read_record(checkpoint.path))
        assert (found[-1].progress.step if found else 0) >= reported, f"{setup}: step {reported} is lost"
        self.counts["kills"] += 1
        self.counts[f"kills on {setup[2]} rank(s)"] += 1
        self.counts["kills that left debris"] += any(
            name.endswith(("-tmp", "-claim")) for name in files_below(str(run))
        )

    def _launch(self, directory, setup, delay):
        """What the job said, and whether it was killed. ``delay`` counts from before its recovery, or from after."""
        self._launches += 1
        reading, writing = os.pipe()
        rendezvous = self.scratch / f"rendezvous-{self._launches}"
        children = [
            _fork(directory, setup, rank, rendezvous, writing, quiet=delay is not None) for rank in range(setup[2])
        ]
        os.close(writing)
        try:
            text = _read(reading)
            if delay is not None:
                if self.random.random() < 0.7 and text.count(b"\n") == 1:
                    text += _read(reading)
                time.sleep(delay)
                # Half of the time one rank is left to find out for itself.
                for child in self.random.sample(children, self.random.randint(1, len(children))):
                    os.kill(child, signal.SIGKILL)
            while more := _read(reading):
                text += more
        except BaseException:
            for child in children:
                os.kill(child, signal.SIGKILL)
            raise
        finally:
            os.close(reading)
            codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
            rendezvous.unlink(missing_ok=True)
        killed = -signal.SIGKILL in codes
        assert killed or not any(codes), f"{setup} failed by itself, with {codes}"
        return [(word, int(step)) for word, step in map(str.split, text.decode().splitlines())], killed


def _fork(*arguments, quiet):
    if child := os.fork():
        return child
    try:
        _train(*arguments)
        os._exit(0)
    except BaseException:
        # A rank whose peer was killed is meant to fail.
        if not quiet or arguments[1][2] == 1:
            traceback.print_exc()
    finally:
        os._exit(1)


def _read(pipe):
    assert select.select([pipe], [], [], _PATIENCE)[0], "the job hangs"
    return os.read(pipe, 1 << 16)


def _ending(directory, setup):
    run = directory / "run"
    ending = {
        "ranks": [torch.load(directory / f"end_{rank}.pt") for rank in range(setup[2])],
        "outputs": [dict(th.load_weights(run / name)) for name in ("output", "output_best")],
        "checkpoints": names(run),
        "files": sorted(name for name in files_below(str(run)) if not name.startswith("journal/")),
    }
    shutil.rmtree(directory)
    return ending
