"""``trainhooks launch``: keep a training command going until it has finished."""

from __future__ import annotations

import argparse
import contextlib
import math
import os

from trainhooks.cli import console
from trainhooks.launch.supervisor import Supervisor
from trainhooks.wording import printable

_EXAMPLES = """\
trainhooks launch -- python train.py
trainhooks launch --hang-minutes 15 -- torchrun --nproc-per-node 8 train.py
trainhooks launch --max-restarts 10 -- srun python train.py"""


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error(f"there is no command to run. For example: {_EXAMPLES.splitlines()[0]}")
    return Supervisor(command, options.max_restarts, options.hang_minutes, _say).run()


def _parser() -> argparse.ArgumentParser:
    parser = console.Parser(
        "launch",
        "Run a training command, and start it again after a crash, a kill, a hang or its own status 75.\n"
        "A signal is passed on: the job saves, and this exits with 75. Under SLURM the job is then requeued.",
        _EXAMPLES,
        usage="trainhooks launch [--max-restarts N] [--hang-minutes M] -- COMMAND ...",
    )
    add = parser.add_argument
    restarts = "give up after N restarts in a row with no new checkpoint (default: %(default)s)"
    add("--max-restarts", type=_count, default=5, metavar="N", help=restarts)
    hang = "restart a job that has made no progress for M minutes; 0 for never (default: %(default)s)"
    add("--hang-minutes", type=_minutes, default=60, metavar="M", help=hang)
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="your command, the same at every start")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 0")
    return int(text)


def _minutes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of at least 0")


def _say(message: str) -> None:
    # A full disk under the log, or a closed terminal, is no reason to drop the job. Python would fail its exit
    # over what is left in the buffer of sys.stderr.
    with contextlib.suppress(OSError):
        os.write(2, f"trainhooks launch: {printable(message)}\n".encode(errors="replace"))
