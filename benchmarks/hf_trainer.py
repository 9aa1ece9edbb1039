"""The plain Hugging Face Trainer and an attached one, under the same faults. ``make bench`` times the two."""

import argparse
import collections
import gc
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from trainhooks.integrations.transformers import attach

PLAIN, JIT, ATTACHED = "Trainer", "Trainer, enable_jit_checkpoint", "Trainer, attach"
UNSAVED = "Trainer, no saves"
SMALL = {"vocab_size": 4096, "n_embd": 192, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
DISTILGPT2 = {"n_layer": 6}
STEPS, SAVE_STEPS = 12, 4


class Watch(TrainerCallback):
    """Notes the time around each step in a file, and sets off a fault some seconds after one step's end."""

    def __init__(self, file, fault):
        self.file, self.fault = file, fault

    def on_step_begin(self, args, state, control, **_):
        self.note("begin", state.global_step + 1)

    def on_step_end(self, args, state, control, **_):
        self.note("end", state.global_step)
        if self.fault and state.global_step == self.fault[1]:
            number, _, delay = self.fault
            threading.Timer(delay, os.kill, (os.getpid(), number)).start()

    def note(self, event, step):
        with self.file.open("a") as file:
            print(event, step, time.monotonic(), file=file)


def build(setup, folder, sizes, fault=None, steps=STEPS):
    set_seed(0)
    rows = torch.randint(4096, (40, 32))
    arguments = TrainingArguments(
        str(folder / "run"),
        max_steps=steps,
        save_strategy="no" if setup == UNSAVED else "steps",
        save_steps=SAVE_STEPS,
        save_total_limit=2,
        per_device_train_batch_size=2,
        enable_jit_checkpoint=setup == JIT,
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(GPT2LMHeadModel(GPT2Config(**sizes)), arguments, None, data)
    trainer.add_callback(Watch(folder / "events", fault))
    for callback in trainer.callback_handler.callbacks:
        if hasattr(callback, "jit_manager"):
            # It waits three seconds after a signal, which is longer than this whole job.
            callback.jit_manager.kill_wait = 0
    if setup == ATTACHED:
        attach(trainer)
    return trainer


def job(setup, folder, fault):
    os.dup2(log := os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(log, 2)
    trainer = build(setup, folder, SMALL, fault)
    trainer.train(resume_from_checkpoint=None if setup == ATTACHED else get_last_checkpoint(folder / "run"))
    torch.save(trainer.model.state_dict(), folder / "result")


def launch(setup, folder, fault=None):
    """In a forked process, which spares each launch the imports. Return whether it ended well."""
    folder.mkdir(exist_ok=True)
    process = multiprocessing.get_context("fork").Process(target=job, args=(setup, folder, fault))
    process.start()
    process.join()
    return process.exitcode == 0


def events(folder):
    lines = (line.split() for line in (folder / "events").read_text().splitlines())
    return [(event, int(step), float(moment)) for event, step, moment in lines]


def pauses(folder):
    """The seconds from the end of each step that saves to the beginning of the next."""
    pairs = itertools.pairwise(events(folder))
    return [later - now for (event, step, now), (_, _, later) in pairs if event == "end" and step % SAVE_STEPS == 0]


def flip_a_bit(folder, share):
    newest = max((folder / "run").glob("**/*.safetensors"), key=lambda file: file.stat().st_mtime_ns)
    data = bytearray(newest.read_bytes())
    data[int(len(data) * (0.1 + 0.8 * share))] ^= 1
    newest.write_bytes(data)


def trial(setup, folder, expected, fault, flip):
    """Return how the second launch ended, and how many steps the two have trained twice."""
    launch(setup, folder, fault=fault)
    if flip is not None:
        flip_a_bit(folder, flip)
    if not launch(setup, folder):
        return "fails", 0
    result = torch.load(folder / "result")
    is_same = all(torch.equal(result[name], value) for name, value in expected.items())
    return "same" if is_same else "differs", sum(event == "end" for event, _, _ in events(folder)) - STEPS


def faults(scratch, trials):
    if not launch(PLAIN, scratch / "unbroken"):
        raise SystemExit((scratch / "unbroken" / "log").read_text())
    expected, moments = torch.load(scratch / "unbroken" / "result"), events(scratch / "unbroken")
    save, step = min(pauses(scratch / "unbroken")), (moments[-1][2] - moments[0][2]) / STEPS
    draw = random.Random(0)
    plans = {
        "SIGKILL during a save": [((signal.SIGKILL, 8, draw.uniform(0, save)), None) for _ in range(trials)],
        "SIGTERM": [((signal.SIGTERM, draw.randint(4, 9), draw.uniform(0, step)), None) for _ in range(trials)],
        "SIGKILL, then one bit of the weights flips": [((signal.SIGKILL, 11, 0), draw.random()) for _ in range(trials)],
    }
    print("| Fault | Setup | Same bits | Other bits | Fails to resume | Steps redone, mean |\n" + "|---" * 6 + "|")
    for name, plan in plans.items():
        for setup in (PLAIN, JIT, ATTACHED) if name == "SIGTERM" else (PLAIN, ATTACHED):
            results = []
            for fault, flip in plan:
                results.append(trial(setup, scratch / "trial", expected, fault, flip))
                shutil.rmtree(scratch / "trial")
            counts = collections.Counter(end for end, _ in results)
            redone = [steps for end, steps in results if end != "fails"]
            mean = f"{statistics.mean(redone):.1f}" if redone else ""
            print(f"| {name} | {setup} | {counts['same']} | {counts['differs']} | {counts['fails']} | {mean} |")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hf_trainer", description=__doc__)
    parser.add_argument("--disk", type=Path, default=Path(), help="a folder on the disk to measure (default: .)")
    parser.add_argument("--trials", type=int, default=10, help="jobs for each fault and setup (default: 10)")
    options = parser.parse_args()
    if options.trials <= 0:
        parser.error("--trials must be above 0")
    if not options.disk.is_dir():
        parser.error(f"no such folder: {options.disk}")
    # Each launch collects garbage, and need not walk the imported modules for that.
    gc.freeze()
    # A forked child cannot use the thread pool of a parent that has computed.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=options.disk) as scratch:
        faults(Path(scratch), options.trials)


if __name__ == "__main__":
    main()
