"""``trainhooks check-resume``: find out whether the user's own command resumes exactly."""

from __future__ import annotations

import argparse
import contextlib
import functools
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainhooks.cli import console
from trainhooks.cli.options import positive
from trainhooks.errors import UsageError
from trainhooks.resume_check.causes import subject
from trainhooks.resume_check.launch import PLACEHOLDER, Launcher, scratch_folder
from trainhooks.resume_check.trial import CommandError, Finding, Options, Trial, Verdict

_EXAMPLES = """\
trainhooks check-resume -- python train.py --out {run_dir}
trainhooks check-resume --steps 200 --at-steps 30,150 -- trainhooks train run_dir={run_dir}
trainhooks check-resume --json -- torchrun --nproc-per-node 2 train.py --out {run_dir}"""


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not any(PLACEHOLDER in word for word in command):
        raise UsageError(
            f"The command must have {PLACEHOLDER} where its run folder goes, since each run needs a new one. "
            f"For example: {_EXAMPLES.splitlines()[0]}"
        )
    if arguments.steps is not None and arguments.steps <= max(arguments.at_steps, default=1):
        raise UsageError(f"--steps {arguments.steps} leaves no step to compare after the last stop. Make it larger.")
    options = Options(arguments.steps, arguments.at_steps, arguments.at_epochs, arguments.ignore)
    with _exit_on_termination(), scratch_folder(arguments.temp_dir, keep=arguments.keep) as folder:
        try:
            with console.progress() as progress:
                announce = functools.partial(console.note, style="dim")
                launcher = Launcher(command, folder, keep=arguments.keep, announce=announce, progress=progress)
                trial = Trial(launcher, options)
                finding = trial.run()
        except CommandError as error:
            console.error(str(error))
            for line in _quoted(error.output):
                console.note(line)
            return 2
        finally:
            if arguments.keep:
                console.note(f"The runs are kept in {folder}")
    if arguments.json:
        console.print_json(_as_json(finding, trial, folder if arguments.keep else None))
    else:
        _show(finding, trial)
    return 0 if finding.verdict is Verdict.EXACT else 1


def _parser() -> argparse.ArgumentParser:
    parser = console.Parser(
        "check-resume",
        "Run your own command unbroken, then with stops, and compare the two step by step.\n"
        "By default it stops early, within an epoch, at an epoch's last step and at an epoch's end.\n"
        "Exits with 0 if the resumes are exact, 1 if not, and 2 if the command cannot be checked.",
        _EXAMPLES,
        usage="trainhooks check-resume [options] -- COMMAND ...",
    )
    add = parser.add_argument
    add("--steps", type=positive, metavar="N", help="check only the first N steps")
    several: dict[str, Any] = {"type": _counts, "action": "extend", "default": [], "metavar": "N,N"}
    add("--at-steps", **several, help="stop after these steps instead")
    add("--at-epochs", **several, help="stop after these epochs instead")
    add("--ignore", action="append", default=[], metavar="NAME", help="do not compare this, as in components.timer")
    add("--temp-dir", metavar="FOLDER", help="where the runs go (default: the system's temporary folder)")
    add("--keep", action="store_true", help="keep the runs, with each launch's output and trace")
    add("--json", action="store_true", help="print the result as JSON")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help=f"your command, with {PLACEHOLDER} as its folder")
    return parser


def _counts(text: str) -> list[int]:
    return [positive(part.strip()) for part in text.split(",")]


@contextlib.contextmanager
def _exit_on_termination() -> Iterator[None]:
    """By default these signals would skip the clean-up, and leave the user's command running."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, leave))
        yield


def _show(finding: Finding, trial: Trial) -> None:
    style = "bold green" if finding.verdict is Verdict.EXACT else "bold red"
    console.say(finding.verdict.replace("_", " "), style)
    console.say(finding.summary)
    if finding.difference is not None and (others := finding.difference.names[1:]):
        console.say(f"Also different there: {', '.join(map(subject, others))}.")
    if finding.advice is not None:
        console.say(f"Likely cause: {finding.advice.cause}")
        console.say(f"Remedy: {finding.advice.remedy}", "bold")
    for message in trial.told.values():
        console.say(f"Audit: {message}", "yellow")
    for note in trial.notes:
        console.say(f"Note: {note}", "yellow")
    for line in _quoted(finding.output):
        console.say(line)


def _quoted(output: tuple[str, ...]) -> list[str]:
    return ["Its output ended with:", *(f"  | {line}" for line in output)] if output else []


def _as_json(finding: Finding, trial: Trial, kept: Path | None) -> dict[str, Any]:
    difference, advice = finding.difference, finding.advice
    return {
        "verdict": finding.verdict.value,
        "summary": finding.summary,
        "difference": difference
        and {
            "name": difference.names[0],
            "key": difference.key,
            "step": difference.step,
            "stage": difference.expected.stage,
            "rank": difference.rank,
            "also": difference.names[1:],
        },
        "cause": advice and advice.cause,
        "remedy": advice and advice.remedy,
        "audit": list(trial.told.values()),
        "notes": trial.notes,
        "output": finding.output,
        "stops": [{"stage": stop.stage, "step": stop.step, "epoch": stop.epoch} for stop in trial.stops],
        "steps": trial.steps,
        "ranks": len(trial.unbroken),
        "launches": trial.launcher.launches,
        "kept": kept,
    }
