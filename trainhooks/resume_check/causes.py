"""Put a difference into words: what it is, its likely cause and the remedy."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trainhooks.hooks.probe import Record
from trainhooks.resume_check.compare import POSITION, Difference, kind_of
from trainhooks.resume_check.evidence import Evidence, Fate

_SUBJECTS = {
    POSITION: "the position in the loop",
    "batch": "the batch",
    "learning_rate": "the learning rate",
    "lr_scheduler": "the scheduler's state",
    "components": "the component",
    "per_rank_components": "the per-rank component",
    "hooks": "the state of the hook",
    "weights": "the weights",
    "buffers": "the model's buffers",
    "optimizer": "the optimizer's state",
}
_SEEDS = {"python": "random.seed", "numpy": "numpy.random.seed"}
_ROOTS = ("model", "optimizer", "lr_scheduler", "components", "per_rank_components", "hooks")
_MAX_NAMED = 3


@dataclass(frozen=True)
class Advice:
    cause: str
    remedy: str


def subject(name: str) -> str:
    kind, _, own = name.partition(".")
    if kind == "random":
        return f"the {own} random state"
    return f"{_SUBJECTS[kind]} {own!r}" if own else _SUBJECTS[kind]


def for_nondeterminism(difference: Difference, unseeded: Collection[str]) -> Advice:
    """``unseeded`` names the global generators that start differently in each launch, and are drawn from."""
    name = difference.names[0]
    if difference.kind in ("components", "per_rank_components", "hooks") and "weights" not in difference.names:
        return Advice(
            "It holds something that varies from launch to launch, such as a time or a generator without a seed.",
            f"Seed it. If it has no effect on training, leave it out with --ignore {shlex.quote(name)}.",
        )
    if unseeded:
        libraries = sorted(item.partition(".")[2] for item in unseeded)
        calls = dict.fromkeys(f"{_SEEDS.get(library, 'torch.manual_seed')}(0)" for library in libraries)
        return Advice(
            f"The script draws from a random state that it never seeds: {', '.join(libraries)}.",
            f"Call {' and '.join(calls)} before the model and the data are built.",
        )
    if difference.kind == "batch":
        return Advice(
            "The data comes from a generator without a seed, or in an order that varies, as that of a set or a glob.",
            "Seed every generator that the data set and the sampler use, and sort lists of files.",
        )
    if difference.kind in (POSITION, "random", "learning_rate", "lr_scheduler"):
        return Advice(
            "Something in the loop depends on the clock, or on a generator without a seed.",
            "Make it depend on run.progress, and seed every generator.",
        )
    return Advice(
        "The model is built or trained with a generator without a seed, or with operations that are not deterministic.",
        "Call torch.manual_seed(0) before the model is built, and torch.use_deterministic_algorithms(True). On CUDA "
        "also set CUBLAS_WORKSPACE_CONFIG=:4096:8 and leave torch.backends.cudnn.benchmark off.",
    )


def for_resume(difference: Difference, trace: Sequence[Record], evidence: Evidence) -> Advice:
    """``trace`` is that of the unbroken run, which shows what the script gives to ``Run``."""
    given = {kind_of(name) for record in trace for name in record.values}
    kind, clues = difference.kind, {name.rpartition(".")[2] for name in evidence.attributes}
    if evidence.fate is not None:
        return _for_fate(evidence.fate, difference)
    if kind == POSITION:
        return Advice(
            "The loop counts its own epochs or steps, so it starts again from zero, or it ends on state that is lost.",
            "Loop over run.epochs() and run.batches(), and read counters from run.progress.",
        )
    if kind == "batch":
        return Advice(
            "The data set, sampler or collate function has state that is not saved, such as a random generator of its "
            "own; or the loader has persistent workers.",
            "Pass that generator to Run in components (per_rank_components if ranks differ). With workers, draw from "
            "the global generators instead, and use trainhooks.ResumableLoader.",
        )
    if kind == "learning_rate":
        return (_for_unsaved(evidence, ("lr_scheduler", "optimizer")) if "lr_scheduler" in given else None) or Advice(
            "The scheduler is stepped after run.step_end() or run.epoch_end(), or something else sets the rate."
            if "lr_scheduler" in given
            else "A scheduler was not given to Run, or the rate is computed from a counter that starts again at zero.",
            "Build every scheduler before the block, pass it as Run(..., lr_scheduler=scheduler) and step it before "
            "run.step_end() or run.epoch_end(). Compute a schedule of your own from run.progress.step.",
        )
    if kind in ("lr_scheduler", "components", "per_rank_components", "hooks"):
        ranks = " If it differs between ranks, pass it in per_rank_components." if difference.rank else ""
        own = difference.names[0].partition(".")[2]
        return _for_unsaved(evidence, (f"{kind}[{own!r}]" if own else kind,)) or Advice(
            "Its load_state_dict does not bring back all of its state; or the script changes it after run.step_end(), "
            "or in code that a resume runs again, such as that at the top of an epoch.",
            "Restore all of it in load_state_dict, update it before run.step_end(), and reset it at an epoch's end "
            f"rather than its start.{ranks}",
        )
    if "training" in clues:
        return Advice(
            "The model is in training mode in one run and in evaluation mode in the other.",
            "Call model.train() at the top of each epoch, and after each evaluation.",
        )
    if "requires_grad" in clues:
        return Advice(
            "Other parameters are frozen after the resume.",
            "Set it from the epoch in every epoch: `if epoch >= 3`, not `if epoch == 3`.",
        )
    if "batch" not in given:
        return Advice(
            "The batches do not come from run.batches(), so a resume may repeat them; or the step uses state that was "
            "not given to Run.",
            "Loop over run.batches(loader), and pass every object that changes during training in components.",
        )
    if "optimizer" in given and (unsaved := _for_unsaved(evidence, _ROOTS)):
        return unsaved
    if kind == "random":
        return Advice(
            "Code that draws random numbers runs in only one of the runs: after run.step_end() or run.epoch_end(), or "
            "on a counter of the script's own. Or the script seeds again after the resume.",
            "Call run.step_end() and run.epoch_end() last, count with run.progress, and seed before the block.",
        )
    if difference.expected.stage != "step":
        return Advice(
            "The script changes this outside a step: in code after run.step_end() or run.epoch_end(), which a resume "
            "skips, or in code that it runs again, such as an initialization within the block.",
            "Initialize before the block, and call run.step_end() and run.epoch_end() last.",
        )
    if "optimizer" not in given:
        return Advice("The optimizer was not given to Run.", "Pass it as Run(..., optimizer=optimizer).")
    return Advice(
        "The step began with the same batch, random state, learning rate and weights, so it uses state that was not "
        "given to Run: an EMA or a teacher, a queue, a GradScaler, a second optimizer, a generator or a counter.",
        "Pass every object that changes during training to Run, as in components={'ema': ema}.",
    )


def _for_fate(fate: Fate, difference: Difference) -> Advice:
    what = repr(difference.key) if difference.key else "It"
    ranks = " If it differs between ranks, pass it in per_rank_components." if difference.rank else ""
    once = "Do that before the block, or only if the run has not been resumed (run.resumed_from is None)."
    repeated = "code that a resume runs again, such as that ahead of the loop or in on_train_start"
    return {
        Fate.NOT_LOADED: Advice(
            f"{what} is not as it was saved right after the load: load_state_dict does not bring it back.",
            f"Restore all of the state in load_state_dict.{ranks}",
        ),
        Fate.RESET: Advice(f"{what} was restored, and then reset to its first value by {repeated}.", once),
        Fate.CHANGED_AGAIN: Advice(f"{what} was restored, and then changed by {repeated}.", once),
        Fate.CHANGE_SKIPPED: Advice(
            f"{what} was restored, but the unbroken run changed it after the save, in code that a resume skips.",
            "Call run.step_end() and run.epoch_end() last.",
        ),
    }[fate]


def _for_unsaved(evidence: Evidence, roots: tuple[str, ...]) -> Advice | None:
    """Blame what is in no state dict, if any of it lies within these objects."""
    if lost := [name for name in evidence.told if name.startswith(roots) and name != evidence.told[name]]:
        return Advice(
            f"The audit could not bring back {_some(lost)}.",
            "Keep what defines it in plain attributes or in a state_dict, and build it from those.",
        )
    if wrong := [name for name in evidence.attributes if name.startswith(roots)]:
        return Advice(
            f"State that is in no state dict was different before that: {_some(wrong)}.",
            "Put it in its owner's state_dict or in a buffer, or leave audit on. Change it before run.step_end().",
        )
    return None


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + (f" and {rest} more" if rest > 0 else "")
