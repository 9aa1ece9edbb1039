"""What a save costs: the stall, the processor's time, the foreground write, and the total time of a training loop."""

import contextlib
import io
import multiprocessing
import os
import shutil
import statistics
import time
from functools import partial

import torch
import xxhash
from zlib_ng import zlib_ng

import trainhooks as th
from benchmarks import savers
from benchmarks.measure import Row, interleaved, off_the_disk, seconds
from benchmarks.workload import WIDTH, Workload

BY_STEPS, BY_HAND, COPY = "trainhooks, by steps or minutes", "trainhooks, run.save()", "copy into warm buffers"
# A save has these after it, for its writer to compete with.
STEPS = 4
STEPS_BEFORE_FIRST = 8


def per_gigabyte(makers, workload, folder, rounds, few=()):
    with savers.opened(makers, workload, folder) as opened:
        times = interleaved({name: saver.trial for name, saver in opened.items()}, rounds, few)
    return {name: value / workload.gigabytes for name, value in times.items()}


def stall(options):
    """Stall of a background save from the second on, with any wait at the next optimizer step"""
    ours = {BY_STEPS: savers.Periodic, BY_HAND: lambda *at: savers.Ours(*at, background=True)}
    makers, workload = (
        {COPY: savers.WarmCopy, **ours, **savers.BACKGROUND_PEERS},
        Workload.transformer(options.gigabytes),
    )
    with off_the_disk(options, 6 * options.gigabytes) as folder:
        times = per_gigabyte(makers, workload, folder, options.rounds)
    return [
        *(Row(name, value, "s/GB") for name, value in times.items()),
        Row("by steps or minutes / the copy", times[BY_STEPS] / times[COPY], "x", 0.5),
        Row("run.save() / the copy", times[BY_HAND] / times[COPY], "x", 1.25),
        Row("run.save() / the best DCP", times[BY_HAND] / min(times[name] for name in times if "DCP" in name), "x", 1),
    ]


def stall_in_a_new_process(gigabytes, folder):
    workload = Workload.transformer(gigabytes, stepped=False)
    with contextlib.closing(savers.Periodic(workload, folder / "run", every=STEPS_BEFORE_FIRST)) as saver:
        for _ in range(STEPS_BEFORE_FIRST - 1):
            saver.step()
            saver.run.step_end()
        saver.step()
        first = saver.trial()
    shutil.rmtree(folder / "run")
    with savers.opened({COPY: savers.WarmCopy}, workload, folder / "copy") as opened:
        return first / workload.gigabytes, first / interleaved({COPY: opened[COPY].trial}, 3)[COPY]


def first_stall(options):
    """A run's first stall, after eight steps"""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.saving", "trainhooks.run.run", "torch._dynamo"])
    with off_the_disk(options, 2 * options.gigabytes) as folder, context.Pool(1, maxtasksperchild=1) as pool:
        found = [pool.apply(stall_in_a_new_process, (options.gigabytes, folder)) for _ in range(min(options.rounds, 3))]
    taken, ratio = map(statistics.median, zip(*found, strict=True))
    return [Row("the first save by steps", taken, "s/GB"), Row("the same / the copy", ratio, "x", 2)]


def frozen(options):
    """Stall when 98% of the model is frozen and skipped"""
    rows = []
    for width, audit, limit in ((WIDTH, "warn", 0.25), (WIDTH, "off", None), (2 * WIDTH, "warn", None)):
        workload = Workload.mostly_frozen(options.gigabytes, width)
        ours = partial(savers.Periodic, processor=th.CheckpointProcessor(skip_frozen=True), audit=audit)
        with off_the_disk(options, 2 * options.gigabytes) as folder:
            times = per_gigabyte({COPY: savers.WarmCopy, BY_STEPS: ours}, workload, folder, options.rounds)
        rows.append(
            Row(f"stall at width {width}, with audit={audit}", times[BY_STEPS] * workload.gigabytes * 1e3, "ms")
        )
        rows.append(Row("the same / a copy of the model", times[BY_STEPS] / times[COPY], "x", limit))
    return rows


def processor_time(options):
    """Processor time of a background save, in all threads"""
    workload, threads = Workload.transformer(options.gigabytes), torch.get_num_threads()

    def spent(action):
        start = time.process_time()
        action()
        return (time.process_time() - start) / workload.gigabytes

    def ours():
        taken = spent(lambda: (opened[BY_STEPS].save(), opened[BY_STEPS].wait()))
        opened[BY_STEPS].clear()
        return taken

    def copy():
        # On one thread, since the others would add the time that they spin for.
        torch.set_num_threads(1)
        taken = spent(opened[COPY].save)
        torch.set_num_threads(threads)
        return taken

    def each(function):
        arrays = [buffer.numpy() for buffer, _ in opened[COPY].pairs]
        return spent(lambda: [function(array) for array in arrays])

    with savers.opened({COPY: savers.WarmCopy, BY_STEPS: savers.Periodic}, workload, options.folder) as opened:
        parts = {COPY: copy, "XXH3": lambda: each(xxhash.xxh3_128), "CRC": lambda: each(zlib_ng.crc32)}
        times = interleaved({**parts, BY_STEPS: ours}, 2 * options.rounds)
    ratio = times[BY_STEPS] / sum(times[name] for name in parts)
    return [*(Row(name, value, "s/GB") for name, value in times.items()), Row("ours / the three", ratio, "x", 1.25)]


def foreground(options):
    """Foreground save, synced"""
    others = {
        f"trainhooks, {kind.__name__}": lambda *at, kind=kind: savers.Ours(*at, background=False, processor=kind())
        for kind in (th.SafetensorsProcessor, th.ShardedProcessor)
    }
    makers = {"raw direct write": savers.RawWrite, **savers.FOREGROUND, **others}
    few = makers.keys() - {"raw direct write", "trainhooks, foreground"}
    times = per_gigabyte(makers, Workload.transformer(options.gigabytes), options.folder, options.rounds, few)
    limits = {"torch.save": 0.8, "safetensors": 1.0, "raw direct write": 1.1}
    return [
        *(Row(name, value, "s/GB") for name, value in times.items()),
        *(Row(f"ours / {peer}", times["trainhooks, foreground"] / times[peer], "x", limits[peer]) for peer in limits),
    ]


def end_to_end(options):
    """Training on every core: time that a save adds to the four steps after it, its own end included"""
    workload = Workload.transformer(options.gigabytes)

    def train(saver):
        saver.save()
        for _ in range(STEPS):
            saver.step()
        saver.wait()

    def steps():
        return seconds(lambda: [workload.step() for _ in range(STEPS)])

    def added(saver):
        # The first step after a pause is slower. And the machine's speed drifts, so steps on both sides are taken off.
        workload.step()
        taken = -steps() / 2 + seconds(lambda: train(saver)) - steps() / 2
        saver.clear()
        os.sync()
        return taken

    peers = {**savers.BACKGROUND_PEERS, "safetensors": savers.Safetensors, "torch.save": savers.TorchSave}
    few = ("safetensors", "torch.save", "DCP async_save, default")
    with savers.opened({BY_STEPS: savers.Periodic, **peers}, workload, options.folder) as opened:
        times = interleaved({name: lambda one=one: added(one) for name, one in opened.items()}, options.rounds, few)
    return [
        Row(f"{STEPS} steps with no save", steps(), "s"),
        *(Row(name, value, "s a save") for name, value in times.items()),
        Row("ours / the best peer", times[BY_STEPS] / min(times[name] for name in peers), "x", 0.3),
    ]


def trainer(options):
    """A Hugging Face Trainer on distilgpt2's architecture: nine steps and three saves, until they are synced"""
    from benchmarks import hf_trainer as hf

    def train(setup):
        options.folder.mkdir()
        job = hf.build(setup, options.folder, hf.DISTILGPT2 if options.gigabytes >= 1 else hf.SMALL, steps=9)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            taken = seconds(lambda: (job.train(), os.sync()))
        stalls[setup] = hf.pauses(options.folder)
        shutil.rmtree(options.folder)
        os.sync()
        return taken

    setups, stalls = (hf.UNSAVED, hf.PLAIN, hf.ATTACHED), {}
    times = interleaved({setup: lambda setup=setup: train(setup) for setup in setups}, 1, setups)
    plain, ours = (times[setup] - times[hf.UNSAVED] for setup in setups[1:])
    return [
        *(Row(setup, value, "s") for setup, value in times.items()),
        *(
            Row(f"{setup}: {nth} stall", stalls[setup][at], "s")
            for setup in setups[1:]
            for at, nth in enumerate(("first", "second"))
        ),
        Row("time added by attach / by the Trainer's own saves", ours / plain, "x"),
    ]
