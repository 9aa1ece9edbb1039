"""What the audit adds to a save and to a step with no save due."""

import contextlib

import torch

import trainhooks as th
from benchmarks.measure import Row, interleaved, seconds
from benchmarks.stepping import STEPS
from benchmarks.workload import Workload
from trainhooks.state.capture import capture
from trainhooks.state.training import live_state

DISTILGPT2_LAYERS = 6


class Capturing(th.Hook):
    """The audit does its work as the state is captured. The copy that follows would only add noise."""

    def before_run(self, context):
        self.context = context

    def capture(self):
        live = live_state(self.context.state)
        capture(live, live.run.ranks, self.context.progress, {})


def audit(options):
    """The audit, on distilgpt2's architecture with AdamW"""
    from transformers import GPT2Config, GPT2LMHeadModel

    layers = max(round(DISTILGPT2_LAYERS * options.gigabytes), 1)
    config = GPT2Config(n_layer=layers, vocab_size=max(round(GPT2Config().vocab_size * options.gigabytes), 2))
    workload = Workload.around(GPT2LMHeadModel(config), stepped=True)
    saves, steps = {}, {}
    with contextlib.ExitStack() as stack:
        for mode in ("warn", "off"):
            hooks = [capturing := Capturing(), th.CheckpointHook(every_steps=10**9)]
            run = th.Run(options.folder / mode, **vars(workload), hooks=hooks, background=False, audit=mode)
            stack.enter_context(run)
            saves[mode] = lambda capturing=capturing: seconds(capturing.capture)
            steps[mode] = lambda run=run: seconds(lambda: [run.step_end() for _ in run.batches(range(STEPS))]) / STEPS
        workload.model(torch.zeros(1, 8, dtype=torch.long))
        step, save = interleaved(steps, options.rounds * 4), interleaved(saves, options.rounds * 4)
    return [
        Row("capture for a save, audit off", save["off"] * 1e3, "ms"),
        Row("added to a save", (save["warn"] - save["off"]) * 1e3, "ms", 20),
        Row("step with no save due, audit off", step["off"] * 1e6, "µs"),
        Row("the same, audit on / off", step["warn"] / step["off"], "x", 1.05),
    ]
