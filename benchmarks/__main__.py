"""Run the benchmarks and print Markdown tables. Linux only; needs 16 GB of memory and 10 GB of disk."""

import argparse
import gc
import resource
import tempfile
import time
import warnings
from pathlib import Path

from benchmarks import auditing, growth, memory, python_state, resuming, saving, scaling, stepping

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(saving.stall, saving.first_stall, saving.frozen, saving.processor_time, saving.foreground),
        *(resuming.resume, memory.memory, python_state.python_state, stepping.step, stepping.loader),
        *(growth.growth, growth.kept, auditing.audit, stepping.history, saving.end_to_end, saving.trainer),
        *(scaling.ranks, scaling.thousand),
    )
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--disk", type=Path, default=Path(), help="a folder on the disk to measure (default: .)")
    parser.add_argument("--gigabytes", type=float, default=1.0, help="the size of the state (default: 1)")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds, for the median (default: 5)")
    parser.add_argument("--kept", type=int, default=5000, help="checkpoints to keep beside a save (default: 5000)")
    parser.add_argument("--chart", type=Path, help="where to draw stall and foreground, as SVG")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    if min(options.gigabytes, options.rounds, options.kept) <= 0:
        parser.error("--gigabytes, --rounds and --kept must be above 0")
    for folder in (options.disk, *([options.chart.parent] if options.chart else ())):
        if not folder.is_dir():
            parser.error(f"no such folder: {folder}")
    if options.chart and not {"stall", "foreground"} & set(options.names or BENCHMARKS):
        parser.error("--chart draws stall and foreground, so name one of them")
    warnings.filterwarnings("ignore", module=r"torch\.distributed")
    results, began = {}, time.monotonic()
    for name in options.names or BENCHMARKS:
        with tempfile.TemporaryDirectory(prefix="bench-", dir=options.disk) as scratch:
            options.folder = Path(scratch) / name
            results[name] = BENCHMARKS[name](options)
        gc.collect()
        print(f"\n| {BENCHMARKS[name].__doc__} | Measured | Target |\n|---|---|---|")
        for row in results[name]:
            print(f"| {row.name} | {row.value:.3g} {row.unit} | {row.target} |", flush=True)
    written = sum(resource.getrusage(who).ru_oublock for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)) * 512
    print(f"\nThis took {time.monotonic() - began:.0f} s, and wrote {written / 1e9:.1f} GB.")
    if options.chart:
        from benchmarks.chart import draw

        draw([*results.get("stall", ()), *results.get("foreground", ())], options.chart)


if __name__ == "__main__":
    main()
