"""``trainhooks rollback``: have a run go back to an earlier checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from trainhooks import tools
from trainhooks.cli import console


def main(argv: Sequence[str]) -> int:
    parser = console.Parser(
        "rollback",
        "Have a run go back to one of its checkpoints when it is next started.\n"
        "Later checkpoints then move to set_aside/, and the best, the outputs and the history follow.",
        "trainhooks rollback runs/demo --to epoch_3\ntrainhooks rollback runs/demo --to iter_9000 --skip-batches 200",
    )
    parser.add_argument("directory", metavar="RUN", help="a run folder that no job is using")
    parser.add_argument("--to", required=True, metavar="NAME", help="the checkpoint, as `trainhooks ls` names it")
    parser.add_argument("--skip-batches", type=int, default=0, metavar="N", help="leave out the N batches after it")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(argv)
    plan = tools.rollback(options.directory, options.to, skip_batches=options.skip_batches)
    if options.json:
        console.print_json(asdict(plan))
        return 0
    console.say(f"The next start goes back to {plan.to}, at step {plan.step:,}.")
    if plan.skip_batches:
        console.say(f"Batches to leave out after it: {plan.skip_batches:,}.")
    if plan.set_aside:
        console.say(f"These will move to set_aside/: {', '.join(plan.set_aside)}.")
    return 0
