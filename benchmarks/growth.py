"""How the cost grows with bytes, with tensors, and with the checkpoints already kept."""

import contextlib
import shutil

import trainhooks as th
from benchmarks.measure import Row, interleaved, off_the_disk, seconds
from benchmarks.savers import Ours
from benchmarks.workload import Workload


def costs(workloads, options, rounds):
    """For each workload, the seconds of a stall, a foreground save and a resume."""

    def saves(folder, background):
        with contextlib.ExitStack() as stack:
            savers = [Ours(one, folder / str(index), background=background) for index, one in enumerate(workloads)]
            trials = [stack.enter_context(contextlib.closing(saver)).trial for saver in savers]
            return interleaved(dict(enumerate(trials)), rounds)

    def resume(index):
        state = th.TrainingState(workloads[index].model, workloads[index].optimizer)
        state.optimizer.state.clear()
        return seconds(lambda: th.CheckpointProcessor().load_checkpoints(folder / str(index), state))

    with off_the_disk(options, 3 * sum(workload.gigabytes for workload in workloads)) as folder:
        times = {"stall": saves(folder, background=True)}
        times["resume"] = interleaved({index: lambda index=index: resume(index) for index in (0, 1)}, rounds)
    times["foreground save"] = saves(options.folder, background=False)
    shutil.rmtree(options.folder)
    return times


def growth(options):
    """Growth (1 is linear)"""
    sized = [Workload.transformer(options.gigabytes * factor) for factor in (0.25, 2)]
    sizes = [workload.gigabytes for workload in sized]
    rows = [
        Row(f"{kind} a byte, {sizes[1]:.1f} GB / {sizes[0]:.1f} GB", time[1] / time[0] * sizes[0] / sizes[1], "x")
        for kind, time in costs(sized, options, min(options.rounds, 2)).items()
    ]
    del sized
    small = [Workload.small_tensors(count) for count in (2_000, 20_000)]
    for kind, time in costs(small, options, options.rounds).items():
        rows.append(Row(f"{kind} a tensor, 20,000 / 2,000", time[1] / time[0] / 10, "x"))
        rows.append(Row(f"{kind}, 20,000 tensors", time[1], "s"))
    return rows


def kept(options):
    """A small save, pruning included, beside those already kept"""
    with contextlib.ExitStack() as stack:

        def beside(count):
            hooks = [th.CheckpointHook(keep_last=count, save_last=False), th.BestCheckpointHook("score")]
            saver = Ours(Workload.small_tensors(8), options.folder / str(count), background=False, hooks=hooks)
            stack.enter_context(contextlib.closing(saver))
            for _ in range(count):
                saver.run.epoch_end({"score": 0.0})
            return lambda: seconds(lambda: saver.run.epoch_end({"score": 0.0}))

        times = interleaved({count: beside(count) for count in (5, options.kept)}, options.rounds * 20)
    shutil.rmtree(options.folder)
    rows = [Row(f"beside {count:,}", time * 1e3, "ms") for count, time in times.items()]
    return [*rows, Row(f"beside {options.kept:,} / beside 5", times[options.kept] / times[5], "x", 1.3)]
