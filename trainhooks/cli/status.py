"""``trainhooks status``: how a run, or each run of a sweep, is doing."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import asdict

from trainhooks import storage, tools
from trainhooks.cli import console
from trainhooks.wording import duration_text

_STYLES = {"running": "green", "preempted": "yellow", "failed": "red", "lost": "red"}
_SETTING_WIDTH = 40


def main(argv: Sequence[str]) -> int:
    parser = console.Parser(
        "status",
        "Say how a run is doing. For a folder of runs, such as a sweep, show a row for each.",
        "trainhooks status runs/demo\ntrainhooks status runs --json",
    )
    parser.add_argument("directory", metavar="DIR", help="a run folder, or a folder of runs")
    parser.add_argument("--json", action="store_true", help="print JSON: an object, or a list for a folder of runs")
    options = parser.parse_args(argv)
    found = tools.status(options.directory)
    if options.json:
        console.print_json([asdict(run) for run in found] if isinstance(found, list) else asdict(found))
    elif isinstance(found, list):
        _show_runs(found, storage.resolve(options.directory))
    else:
        _show(found)
    return 0


def _show(run: tools.Status) -> None:
    cause = f" by {run.cause}" if run.state == "preempted" and run.cause else ""
    facts = {
        "state": f"{run.state}{cause}; last heard of {duration_text(time.time() - run.updated)} ago",
        "step": f"{run.step:,}, epoch {run.epoch:,}",
        "launches": run.launches,
        "newest": (run.newest or "no checkpoint") + ("" if run.is_finite else ", whose weights hold NaN or Inf"),
        "best": run.best and f"{run.best}, {_score(run)}",
        "last error": run.last_error,
        "rollback": run.pending_rollback and f"at the next start, {run.pending_rollback}",
        "done twice": None if run.steps_done_twice is None else f"{run.steps_done_twice:,} of the steps",
        "time": run.time_shares and ", ".join(f"{share:.1%} {name}" for name, share in run.time_shares.items()),
        "id": run.id,
    }
    for name, fact in facts.items():
        if fact is not None:
            console.say(f"{name:<12}{fact}", _STYLES.get(run.state, "") if name == "state" else "")
    if run.time_shares is None:
        console.say("This folder has no journal, so all this comes from its checkpoints.")


def _show_runs(runs: Sequence[tools.Status], folder: str) -> None:
    keys = list(runs[0].settings)
    console.table(
        ["run", "state", "step", "launches", *keys, "best"],
        [
            [
                run.directory.removeprefix(folder).lstrip("/"),
                run.state + ("" if run.is_finite else " (NaN)"),
                run.step,
                run.launches or "",
                *(_short(run.settings[key]) for key in keys),
                _score(run),
            ]
            for run in runs
        ],
        right=["step", "launches"],
        styles=[_STYLES.get(run.state, "") for run in runs],
    )


def _score(run: tools.Status) -> str:
    return "" if run.best_score is None else f"{run.best_metric} {run.best_score:.5g}"


def _short(value: object) -> str:
    text = "" if value is None else str(value)
    return text if len(text) <= _SETTING_WIDTH else f"...{text[3 - _SETTING_WIDTH :]}"
