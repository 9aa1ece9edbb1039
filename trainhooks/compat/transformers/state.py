"""What a trainer sums up between two logs, and its way of loading its own checkpoints."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import TrainerState

from trainhooks.compat.patches import replaced
from trainhooks.errors import MismatchError

_COUNTS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "_initial_num_input_tokens_seen")
_SUMS = ("_tr_loss", "current_flos")
# A subclass from elsewhere may use TRL's names for something else.
_SUMS_OF_TRL = ("_metrics", "_total_train_tokens")


def read_counts(trainer: Any) -> dict[str, Any]:
    """Those that are the same on all ranks. Older releases have no ``_initial_global_step``, and count from 0."""
    return {name: getattr(trainer, name, 0) for name in _COUNTS}


def write_counts(trainer: Any, counts: Mapping[str, Any]) -> None:
    for name in _COUNTS:
        setattr(trainer, name, counts[name])


class Sums:
    """A component with what one rank has gathered for the next log. The Trainer's own checkpoints drop it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.grad_norm: Any = None
        self.learning_rate: Any = None

    def state_dict(self) -> dict[str, Any]:
        sums = {name: value for name, value in vars(self._trainer).items() if name in _sums_of(self._trainer)}
        return {"sums": sums, "grad_norm": self.grad_norm, "learning_rate": self.learning_rate}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self._trainer).update(state["sums"])
        self._trainer._tr_loss = self._trainer._tr_loss.to(self._trainer.args.device)
        self.grad_norm, self.learning_rate = state["grad_norm"], state["learning_rate"]


@contextlib.contextmanager
def known_to_the_audit(trainer: Any) -> Iterator[None]:
    """Have the audit look only at what a subclass adds: the adapter stores all that counts of the trainer's own."""
    modules = {inspect.getmodule(base) for base in _bases(trainer, "transformers")}
    # The trainer makes many of its attributes late, so they are read from its code.
    names = {name for module in modules if module for name in re.findall(r"\bself\.(\w+)", inspect.getsource(module))}
    names.update(_sums_of(trainer), ["ref_model"] if _bases(trainer, "trl") else [])
    own = vars(trainer).get("trainhooks_ignore")
    given = getattr(trainer, "trainhooks_ignore", ())
    trainer.trainhooks_ignore = {*names, *([given] if isinstance(given, str) else given)}
    try:
        yield
    finally:
        del trainer.trainhooks_ignore
        if own is not None:
            trainer.trainhooks_ignore = own


def _bases(trainer: Any, package: str) -> list[type]:
    return [base for base in type(trainer).__mro__ if base.__module__.startswith(f"{package}.")]


def _sums_of(trainer: Any) -> tuple[str, ...]:
    return (*_SUMS, *_SUMS_OF_TRL) if _bases(trainer, "trl") else _SUMS


def kept_evaluation_loaders(trainer: Any) -> list[str]:
    """The names of the evaluation data sets whose persistent workers have started."""
    return sorted(getattr(trainer, "_eval_dataloaders", ()))


def load_own_checkpoint(trainer: Any, folder: str, stored: TrainerState) -> None:
    """Have the trainer load a ``checkpoint-N``, and start its sums there, as its own resume does."""

    warn_of_missing_keys = trainer._issue_warnings_after_load

    def check(result: Any) -> None:
        # The trainer only warns, and trains on with the weights that the model had before.
        if result.unexpected_keys:
            raise MismatchError(
                f"{folder} holds weights that this model does not have, such as {result.unexpected_keys[0]}. "
                "Use another folder, and build the model with from_pretrained on that checkpoint."
            )
        warn_of_missing_keys(result)

    with replaced(trainer, "_issue_warnings_after_load", check):
        trainer._load_from_checkpoint(folder)
    trainer._load_optimizer_and_scheduler(folder)
    trainer._load_scaler(folder)
    trainer._load_rng_state(folder)
    trainer._globalstep_last_logged = trainer._initial_global_step = stored.global_step
    trainer._initial_num_input_tokens_seen = stored.num_input_tokens_seen
