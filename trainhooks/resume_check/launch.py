"""Launch the user's command with the probe in it, and read what the probe wrote."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from trainhooks.errors import UsageError
from trainhooks.hooks.probe import PLAN_VARIABLE, Plan, Record
from trainhooks.tools.reporting import OnProgress, counter

log = logging.getLogger(__name__)

PLACEHOLDER = "{run_dir}"

_TRAINING_STAGES = ("batch", "step", "epoch", "end")
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 3
_TAIL_LINES = 20
_TAIL_BYTES = 64 << 10

# Each rank's records of training, in order.
Traces = Mapping[int, Sequence[Record]]


@dataclass(frozen=True)
class Launch:
    """``facts`` has the first record of each stage that is not one of training, from the lowest rank that has one.

    ``loads`` has each rank's state as it was loaded, and ``told`` what the audit found on any rank, by subject.
    """

    traces: Traces
    facts: Mapping[str, Record]
    status: int
    output: tuple[str, ...]
    loads: Mapping[int, Record]
    told: Mapping[str, str]

    @property
    def failed(self) -> bool:
        # torchrun exits with 1 whatever its workers return, so only the trace shows a stop.
        return self.status != 0 and "stopped" not in self.facts

    @property
    def failure(self) -> str:
        how = f"was killed by signal {-self.status}" if self.status < 0 else f"exited with status {self.status}"
        error = self.facts.get("error")
        return f"{how} after step {error.step} ({error.text})" if error else how


@contextlib.contextmanager
def scratch_folder(parent: str | None, *, keep: bool) -> Iterator[Path]:
    try:
        folder = Path(tempfile.mkdtemp(prefix="check-resume-", dir=parent)).resolve()
    except OSError as error:
        raise UsageError(
            f"Cannot make a folder in {parent or tempfile.gettempdir()}: {error.strerror}. "
            "Give --temp-dir a local folder that exists."
        ) from None
    try:
        yield folder
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)
            if folder.exists():
                log.warning("%s could not be removed.", folder)


class Launcher:
    """Every run gets the same path, since a script may put that path in its state or derive a seed from it."""

    def __init__(
        self, command: Sequence[str], folder: Path, *, keep: bool, announce: Callable[[str], None], progress: OnProgress
    ) -> None:
        self._announce, self._progress = announce, progress
        self._folder, self._keep = folder, keep
        self._current = folder / "current"
        self.run_dir = str(self._current / "run")
        self._command = [argument.replace(PLACEHOLDER, self.run_dir) for argument in command]
        self.launches = 0
        self._last_step: int | None = None

    def set_aside(self, name: str) -> None:
        """Make way for a run that starts afresh."""
        if self._keep:
            self._current.rename(self._folder / name)
        else:
            shutil.rmtree(self._current)

    def launch(self, title: str, until: Record | None = None, max_steps: int | None = None) -> Launch:
        """Run the command up to the end of a step or an epoch, or for so many steps, or else to its own end."""
        self.launches += 1
        traces = self._folder / f"launch_{self.launches}"
        traces.mkdir()
        Path(self.run_dir).mkdir(parents=True, exist_ok=True)
        plan = Plan(
            str(traces),
            str(self._current),
            stop_at_step=until.step if until and until.stage == "step" else None,
            stop_at_epoch=until.epoch if until and until.stage == "epoch" else None,
            max_steps=max_steps,
        )
        output = traces / "output.log"
        self._announce(f"Launch {self.launches}: {title}")
        process = self._start(plan, output)
        try:
            last_step = until.step if until else max_steps or self._last_step
            _follow(process, traces, counter(self._progress, "Steps", last_step))
        finally:
            if process.poll() is None:
                _end(process)
        ranks = {int(path.stem): _records(path.read_bytes()) for path in traces.glob("*.jsonl")}
        facts: dict[str, Record] = {}
        told: dict[str, str] = {}
        for record in (record for rank in sorted(ranks) for record in ranks[rank]):
            if record.stage not in _TRAINING_STAGES:
                facts.setdefault(record.stage, record)
            if record.stage == "audit":
                told |= {subject: text for subject, text in record.values.items() if subject not in told}
        training = {rank: [item for item in ranks[rank] if item.stage in _TRAINING_STAGES] for rank in sorted(ranks)}
        if self._last_step is None and training.get(0):
            self._last_step = training[0][-1].step
        loads = {rank: item for rank, records in ranks.items() for item in records if item.stage == "load"}
        return Launch(training, facts, process.returncode, _last_lines(output), loads, told)

    def _start(self, plan: Plan, path: Path) -> subprocess.Popen[bytes]:
        environment = {**os.environ, PLAN_VARIABLE: json.dumps(asdict(plan)), "PYTHONUNBUFFERED": "1"}
        with path.open("wb") as output:
            try:
                # A new session keeps Ctrl-C from the command, so that we can find its children before we end it.
                return subprocess.Popen(
                    self._command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    env=environment,
                    start_new_session=True,
                )
            except OSError as error:
                raise UsageError(
                    f"Cannot start {shlex.quote(self._command[0])}: {error.strerror}. Give the program and its "
                    f"arguments as separate words, as in: -- python train.py --out {PLACEHOLDER}"
                ) from None


def _follow(process: subprocess.Popen[bytes], traces: Path, advance: Callable[[float], None]) -> None:
    shown = 0
    while process.poll() is None:
        step = max(_latest_step(traces), shown)
        advance(step - shown)
        shown = step
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)


def _end(process: subprocess.Popen[bytes]) -> None:
    """End the process and its descendants. Its group would not do: torchrun's and DataLoader's workers leave it."""
    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        family.append(psutil.Process(process.pid))
        family += family[0].children(recursive=True)
    try:
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.terminate()
        psutil.wait_procs(family, _GRACE_SECONDS)
    finally:
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        process.wait()


def _records(data: bytes) -> list[Record]:
    # What follows the last newline is a line that is still being written, or was cut off by a kill.
    return [Record(**json.loads(line)) for line in data.split(b"\n")[:-1]]


def _tail(path: Path) -> bytes:
    """The whole lines near the end of a file."""
    with path.open("rb") as file:
        start = file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        data = file.read(_TAIL_BYTES)
    return data[data.find(b"\n") + 1 :] if start else data


def _latest_step(traces: Path) -> int:
    path = traces / "0.jsonl"
    lines = _tail(path).split(b"\n")[-2:] if path.exists() else []
    return max((record.step for record in _records(b"\n".join(lines))), default=0)


def _last_lines(path: Path) -> tuple[str, ...]:
    # A progress bar redraws its line after a carriage return.
    lines = [line.rstrip().rpartition("\r")[2] for line in _tail(path).decode(errors="replace").split("\n")]
    # torchrun ends with a long traceback of its own, which would push out the worker's.
    end = next((index + 1 for index, line in enumerate(lines) if "failed (exitcode:" in line), len(lines))
    return tuple(line for line in lines[:end] if line)[-_TAIL_LINES:]
