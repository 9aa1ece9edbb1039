"""``trainhooks ls``: a run's checkpoints, from their manifests alone."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import asdict

from trainhooks import storage
from trainhooks.cli import console
from trainhooks.tools.listing import Row, metric_keys, rows_of, runs_below
from trainhooks.tools.run_folder import read_run
from trainhooks.wording import duration_text, plural, size_text

_METRIC_COLUMNS = 4
_RUNS_SHOWN = 10


def main(argv: Sequence[str]) -> int:
    parser = console.Parser(
        "ls",
        "List a run's checkpoints, oldest first. No checksum is computed: that is `trainhooks verify`.",
        "trainhooks ls runs/demo\ntrainhooks ls s3://bucket/runs/demo --json",
    )
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--all-metrics", action="store_true", help=f"show more than {_METRIC_COLUMNS} metrics")
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    options = parser.parse_args(argv)
    folder = storage.resolve(options.run)
    catalogue = read_run(folder)
    rows = rows_of(folder, catalogue)
    if options.json:
        console.print_json([asdict(row) for row in rows])
    elif rows:
        _show(rows, metric_keys(catalogue.records), options.all_metrics)
    else:
        _show_nothing(folder)
    if bare := catalogue.bare_pairs():
        console.note(f"Without a manifest, so unfinished, copied or another tool's: {', '.join(bare)}.")
    return int(any(row.problem for row in rows))


def _show_nothing(folder: str) -> None:
    console.say(f"{folder} holds no trainhooks checkpoints.")
    if runs := list(itertools.islice(runs_below(folder), _RUNS_SHOWN)):
        console.say("The runs below it include:")
        for run in runs:
            console.say(f"  {run}")
    elif storage.names(folder):
        console.say("`trainhooks inspect` reads an output folder, and the files and folders of other tools.")


def _show(rows: Sequence[Row], metrics: Sequence[str], all_metrics: bool) -> None:
    shown = metrics if all_metrics else metrics[:_METRIC_COLUMNS]
    numbers = ["epoch", "step", "batch", *shown, "size", "age"]
    console.table(
        ["", "name", *numbers, "kept for"],
        [
            [
                "*" if row.resume else "",
                row.name,
                *("" if count is None else count for count in (row.epoch, row.step, row.batch)),
                *(f"{row.metrics[key]:.5g}" if key in row.metrics else "" for key in shown),
                "" if row.size is None else size_text(row.size),
                "" if row.created is None else duration_text(time.time() - row.created),
                _status(row),
            ]
            for row in rows
        ],
        right=numbers,
        styles=["red" if row.problem else "green" if row.resume else "" for row in rows],
    )
    total = f"{plural(len(rows), 'checkpoint')}, {size_text(sum(row.size or 0 for row in rows))}."
    resumed = next((row.name for row in rows if row.resume), None)
    console.say(f"{total} " + (f"A resume would take {resumed} (*)." if resumed else "None can be resumed."))
    if hidden := len(metrics) - len(shown):
        console.say(f"--all-metrics shows {hidden} more.")
    for row in rows:
        if row.problem:
            console.say(row.problem, "red")


def _status(row: Row) -> str:
    if row.problem:
        return "DAMAGED"
    notes = [*(["without frozen tensors"] if row.skipped else []), *([] if row.finite else ["NaN or Inf"])]
    return (", ".join(row.kept_for) or "nothing") + (f" ({', '.join(notes)})" if notes else "")
