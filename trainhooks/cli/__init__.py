"""The ``trainhooks`` command: find the subcommand, run it, and turn what it raises into an exit status."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from trainhooks.cli import console
from trainhooks.errors import DamageError, MismatchError, TrainhooksError
from trainhooks.wording import for_the_shell

# Each is the module of that name, with a main(argv) -> int. It is imported only when used: most need torch.
_COMMANDS = {
    "ls": "list a run's checkpoints, why each is kept, and which one a resume would take",
    "status": "say how a run, or each run of a sweep, is doing",
    "history": "print a run's metrics, as an unbroken run would have given them",
    "report": "write one page with the curves, launches and checkpoints of some runs",
    "rollback": "have a run go back to an earlier checkpoint at its next start",
    "inspect": "show a checkpoint's modules, tensors, trainer state and config",
    "verify": "check files against their checksums",
    "diff": "compare the weights of two checkpoints",
    "export": "convert, cut, merge or average weights",
    "prune": "remove the checkpoints that the retention rules do not keep",
    "check-resume": "find out whether your own script resumes exactly",
    "launch": "keep a training command going through crashes, hangs, signals and requeues",
    "train": "train from a Hydra config",
}
_DEBUG = "TRAINHOOKS_DEBUG"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its status: 0 when all is well, 1 for damage or a difference, 2 for bad input."""
    try:
        status = _status(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        console.note("Interrupted.")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain of it again in its last flush.
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _status(argv: list[str]) -> int:
    # Training runs the user's own Python code, which has its own logging and needs its tracebacks.
    training = argv[:1] == ["train"]
    try:
        command = _parser().parse_args(argv[:1]).command
        with contextlib.ExitStack() as stack:
            if not training:
                stack.enter_context(console.showing_warnings())
                stack.enter_context(for_the_shell())
            status: int = import_module(f"{__name__}.{command.replace('-', '_')}").main(argv[1:])
        return status
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        raise
    except BrokenPipeError:
        raise
    except Exception as error:
        if os.environ.get(_DEBUG) or (training and not isinstance(error, TrainhooksError)):
            raise
        if isinstance(error, TrainhooksError):
            console.error(str(error))
        else:
            console.error(f"{type(error).__name__}: {error}. Set {_DEBUG}=1 to see where it came from.")
        return 1 if isinstance(error, DamageError | MismatchError) else 2


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        console.say(f"trainhooks {version('trainhooks')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    listed = "\n".join(f"  {name:<14}{summary}" for name, summary in _COMMANDS.items())
    parser = console.Parser(
        "",
        f"Checkpoints from the shell.\n\ncommands:\n{listed}",
        "trainhooks ls runs/demo\ntrainhooks export runs/demo model.safetensors --pick best\ntrainhooks export --help",
        usage="trainhooks [--help] [--version] COMMAND ...",
    )
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="one of the above")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    return parser
