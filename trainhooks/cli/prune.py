"""``trainhooks prune``: apply retention rules to a run that is not live."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import asdict

from trainhooks import tools
from trainhooks.cli import console
from trainhooks.cli.options import add_processor_option, add_ranking_options, call
from trainhooks.folder.retention import UNKNOWN_POLICY
from trainhooks.wording import plural, size_text


def main(argv: Sequence[str]) -> int:
    options = _parser().parse_args(argv)
    pruning = call(tools.prune, options)
    if options.json:
        console.print_json(asdict(pruning))
    else:
        _show(pruning.checkpoints, done=options.yes)
    return int(any(row.problem for row in pruning.checkpoints))


def _parser() -> argparse.ArgumentParser:
    parser = console.Parser(
        "prune",
        "Remove the checkpoints that the run's retention rules, or the ones given here, do not keep.\n"
        "Those that stay are verified first. Nothing is removed without --yes.",
        "trainhooks prune runs/demo --keep-last 2\ntrainhooks prune runs/demo --keep-last 1 --keep-best 3 --yes",
    )
    parser.add_argument("directory", metavar="RUN", help="a run folder that no job is using")
    parser.add_argument("--keep-last", type=int, metavar="N", help="keep the newest N")
    parser.add_argument(
        "--keep-every-epochs",
        type=int,
        metavar="N",
        help="keep the end of every Nth epoch; 0 turns the run's rule off",
    )
    parser.add_argument("--keep-best", type=int, metavar="K", help="keep the best K by each metric that ranks")
    add_ranking_options(parser)
    add_processor_option(parser)
    parser.add_argument("--yes", action="store_true", help="remove them")
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _show(rows: Sequence[tools.Decision], *, done: bool) -> None:
    words = {"keep": "keep", "remove": "removed" if done else "would remove", "damaged": "DAMAGED"}
    console.table(
        ["name", "size", "action", "why"],
        [
            [
                row.name,
                "" if row.size is None else size_text(row.size),
                words[row.action],
                f"Left alone. {row.problem}" if row.problem else ", ".join(row.kept_for),
            ]
            for row in rows
        ],
        right=["size"],
        styles=[{"keep": "", "remove": "yellow", "damaged": "red"}[row.action] for row in rows],
    )
    sizes = [row.size or 0 for row in rows if row.action == "remove"]
    amount = f"{plural(len(sizes), 'checkpoint')}, {size_text(sum(sizes))}"
    if sizes:
        console.say(f"Removed {amount}." if done else f"This is a dry run. --yes removes {amount}.")
    elif any("no limit" in row.kept_for for row in rows):
        console.say("Nothing to remove: the run set no limit. Set one with --keep-last.")
    elif any(reason.startswith(UNKNOWN_POLICY) for row in rows for reason in row.kept_for):
        console.say("Nothing to remove: only the job can run its retention policy. --keep-last takes its place.")
    else:
        console.say("Nothing to remove.")
