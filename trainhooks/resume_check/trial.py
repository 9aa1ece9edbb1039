"""The experiment: one unbroken run, one run with stops, and a second unbroken run only if those two differ."""

from __future__ import annotations

import enum
import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from trainhooks.errors import UsageError
from trainhooks.hooks.probe import Record
from trainhooks.resume_check import causes, evidence
from trainhooks.resume_check.causes import Advice
from trainhooks.resume_check.compare import (
    POSITION,
    Difference,
    between,
    differing,
    first_difference,
    kind_of,
    moment,
    pairs,
    place,
)
from trainhooks.resume_check.launch import PLACEHOLDER, Launch, Launcher, Traces
from trainhooks.resume_check.stops import chosen_stops, default_stops, safe_points
from trainhooks.wording import plural


class Verdict(str, enum.Enum):
    EXACT = "exact"
    NOT_EXACT = "not_exact"
    NOT_DETERMINISTIC = "not_deterministic"
    NOT_RESUMED = "not_resumed"
    RESUME_FAILED = "resume_failed"


class CommandError(UsageError):
    """The user's command gave nothing to check. ``output`` has its last lines."""

    def __init__(self, message: str, output: tuple[str, ...]) -> None:
        super().__init__(message)
        self.output = output


@dataclass(frozen=True)
class Options:
    steps: int | None = None
    at_steps: Sequence[int] = ()
    at_epochs: Sequence[int] = ()
    ignore: Sequence[str] = ()


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    summary: str
    advice: Advice | None = None
    difference: Difference | None = None
    output: tuple[str, ...] = ()


@dataclass
class Trial:
    """``stops`` are those that the run was resumed from so far, and ``notes`` what the verdict leaves out.

    ``told`` has what the audit found in any launch, by subject.
    """

    launcher: Launcher
    options: Options
    unbroken: Traces = field(default_factory=dict)
    stops: list[Record] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    told: dict[str, str] = field(default_factory=dict)
    _ignored: set[str] = field(default_factory=set)
    _unseeded: set[str] = field(default_factory=set)

    @property
    def trace(self) -> Sequence[Record]:
        return next(iter(self.unbroken.values()), ())

    @property
    def steps(self) -> int:
        return sum(record.stage == "step" for record in self.trace)

    def run(self) -> Finding:
        first = self._afresh("unbroken", max_steps=self.options.steps)
        if refused := first.facts.get("refused"):
            return Finding(
                Verdict.NOT_RESUMED,
                f"The script's run folder or mirror is {refused.text}, which is not in {PLACEHOLDER}. The script was "
                "stopped before its Run read or wrote anything there.",
                Advice(
                    "The script does not use that argument for its Run, or the Run has a mirror.",
                    f"Pass {PLACEHOLDER} on to Run, and check it without the mirror.",
                ),
            )
        self.unbroken = first.traces
        if self.steps < 2:
            raise CommandError(
                f"The script's Run completed {self.steps} of the two steps that a check needs. "
                "Call run.step_end() after each optimizer step.",
                first.output,
            )
        if later := first.facts.get("again"):
            self.notes.append(f"Only the first Run was checked. The script was ended as it opened {later.text}.")
        self._ignore(self.options.ignore)
        at_steps, at_epochs = self.options.at_steps, self.options.at_epochs
        stops = chosen_stops(self.trace, at_steps, at_epochs) if at_steps or at_epochs else default_stops(self.trace)
        self.launcher.set_aside("unbroken")
        return self._run_with(stops, end=self.trace[-1] if "stopped" in first.facts else None)

    def _run_with(self, stops: Sequence[Record], end: Record | None) -> Finding:
        # Up to its first stop this is a second unbroken run.
        launch = self._afresh(f"afresh, to {place(stops[0])}", stops[0])
        self._find_unseeded(launch.traces)
        if difference := first_difference(between(self.unbroken, None, stops[0]), launch.traces, self._ignored):
            return self._not_deterministic(difference)
        metrics: set[str] = set()
        for stop, until in zip(stops, [*stops[1:], end], strict=True):
            self.stops.append(stop)
            saved = launch.facts.get("stopped")
            launch = self._launch(f"resumed, to {place(until or self.trace[-1])}", until)
            if finding := self._failed_resume(launch, stop, saved):
                return finding
            expected = between(self.unbroken, stop, until)
            if difference := first_difference(expected, launch.traces, self._ignored):
                return self._blame(difference, stop, launch)
            for ours, theirs in pairs(expected, launch.traces):
                metrics.update(name for name in differing(ours.clues, theirs.clues) if kind_of(name) == "metrics")
        if metrics:
            self.notes.append(
                f"Training is the same, but these metrics are not: {_own_names(metrics)}. That is natural for a time; "
                "a running mean or a best value so far must be kept in components."
            )
        if self._unseeded:
            self.notes.append(f"Drawn from without a seed, with no effect on training: {_own_names(self._unseeded)}.")
        resumes = plural(len(stops), "resume")
        extent = f"the first {self.steps} steps" if end else f"all {self.steps} steps"
        return Finding(Verdict.EXACT, f"With {resumes}, {extent} have the same bits as in an unbroken run.")

    def _launch(self, title: str, until: Record | None, max_steps: int | None = None) -> Launch:
        launch = self.launcher.launch(title, until, max_steps)
        self.told |= {subject: text for subject, text in launch.told.items() if subject not in self.told}
        return launch

    def _afresh(self, title: str, until: Record | None = None, max_steps: int | None = None) -> Launch:
        launch = self._launch(title, until, max_steps)
        if "refused" in launch.facts:
            return launch
        if launch.failed:
            raise CommandError(f"The command {launch.failure}, before any resume was tried.", launch.output)
        if "open" not in launch.facts:
            raise CommandError(
                "The command ended without opening a trainhooks.Run, so there is nothing to check. It must train "
                "within `with trainhooks.Run(...)`, on this machine, and with the environment that it is given.",
                launch.output,
            )
        return launch

    def _ignore(self, patterns: Sequence[str]) -> None:
        names = sorted({name for record in self.trace for name in record.values})
        for pattern in patterns:
            if not (matches := [name for name in names if fnmatch.fnmatchcase(name, pattern)]):
                raise UsageError(f"--ignore {pattern!r} matches nothing. This script has: {', '.join(names)}.")
            self._ignored.update(matches)
        if self._ignored:
            self.notes.append(f"Not compared: {', '.join(sorted(self._ignored))}.")

    def _find_unseeded(self, again: Traces) -> None:
        """Few scripts seed every library. Such a state cannot be compared, and matters only by what it changes."""
        for rank, trace in self.unbroken.items():
            for ours, theirs in zip(trace[:1], again.get(rank, ()), strict=False):
                names = {name for name in differing(ours.values, theirs.values) if kind_of(name) == "random"}
                self._ignored |= names
                self._unseeded |= {name for name in names if len({item.values.get(name) for item in trace}) > 1}

    def _failed_resume(self, launch: Launch, stop: Record, saved: Record | None) -> Finding | None:
        if launch.failed and "refused" not in launch.facts:
            return Finding(
                Verdict.RESUME_FAILED,
                f"Run again after a stop at {place(stop)}, the command {launch.failure}.",
                Advice(
                    "The script needs a new folder, or a variable that is set only in code that the resume skipped.",
                    "Let the same command run twice in one folder, and after a resume with no batches left.",
                ),
                output=launch.output,
            )
        loaded, opened = launch.facts.get("load"), launch.facts.get("open") or launch.facts.get("refused")
        if loaded and (loaded.step, loaded.epoch) == (stop.step, stop.epoch):
            return None
        if opened is None:
            advice = Advice("It ended without opening a Run.", "Leave it to Run to decide whether work is left.")
        elif saved and not saved.text.startswith(f"{opened.text}/"):
            advice = Advice(
                f"It saved to {self._shown(saved.text)}, and then looked in {self._shown(opened.text)}.",
                "Give Run the same folder at every launch, with no time, process id or version number in its name.",
            )
        else:
            advice = Advice("The checkpoint was gone from its folder.", "Do not clear the run folder at a launch.")
        summary = f"Run again after a stop at {place(stop)}, the script did not carry on from there."
        return Finding(Verdict.NOT_RESUMED, summary, advice)

    def _blame(self, difference: Difference, stop: Record, resumed: Launch) -> Finding:
        """The resume is at fault only if an unbroken run can be repeated up to that point."""
        self.launcher.set_aside("stopped")
        later = (point for point in safe_points(self.trace) if moment(point) >= moment(difference.expected))
        until = next(later, None)
        again = self._afresh("unbroken again, to see whether the script is deterministic", until)
        if unsteady := first_difference(between(self.unbroken, None, until), again.traces, self._ignored):
            return self._not_deterministic(unsteady)
        compared = pairs(between(self.unbroken, stop, None), resumed.traces)
        moved = next((ours for ours, theirs in compared if "weights" in differing(ours.values, theirs.values)), None)
        if moved is not None and difference.kind != "weights":
            self.notes.append(f"The weights differ from {place(moved)}.")
        shown = evidence.gather(difference, stop, self.unbroken, resumed, again, self.told)
        return Finding(
            Verdict.NOT_EXACT,
            f"After a stop at {place(stop)}, {self._describe(difference)}. A second unbroken run is the same up to "
            "there, so the resume is at fault.",
            causes.for_resume(difference, self.trace, shown),
            difference,
        )

    def _not_deterministic(self, difference: Difference) -> Finding:
        return Finding(
            Verdict.NOT_DETERMINISTIC,
            f"Between two runs that were never stopped, {self._describe(difference)}. A resume cannot be judged until "
            "such runs agree.",
            causes.for_nondeterminism(difference, self._unseeded),
            difference,
        )

    def _describe(self, difference: Difference) -> str:
        name, found = difference.names[0], difference.found
        what = causes.subject(name)
        if difference.kind == "learning_rate" and found is not None:
            what += f" ({found.values.get(name)} instead of {difference.expected.values.get(name)})"
        elif difference.kind == POSITION:
            what += f" (it was at {place(found)})" if found else " (it had ended)"
        elif difference.key is not None:
            others = len(difference.keys) - 1
            what += f" (key {difference.key!r}{f', and {others} more' if others else ''})"
        rank = f" on rank {difference.rank}" if len(self.unbroken) > 1 else ""
        return f"the first difference is in {what}{rank}, at {place(difference.expected)}"

    def _shown(self, path: str) -> str:
        return path.replace(self.launcher.run_dir, PLACEHOLDER)


def _own_names(names: Iterable[str]) -> str:
    return ", ".join(sorted(name.partition(".")[2] for name in names))
