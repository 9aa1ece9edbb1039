"""Put stored state back into live objects: all of it on every rank, or none."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from trainhooks.data import random_state
from trainhooks.errors import MismatchError, TrainhooksError
from trainhooks.formats import plain
from trainhooks.formats.trainer_state import RankState, StoredState
from trainhooks.ranks import Ranks
from trainhooks.state.live import LiveState, Stateful, label
from trainhooks.state.parts import gradients, model, objects, optimizers, platform, replicas
from trainhooks.state.public_config import config_changes
from trainhooks.tensors.names import metadata_of, set_metadata


@dataclass(frozen=True)
class LoadReport:
    """What a load did."""

    path: str
    """The checkpoint that was loaded."""
    restored: tuple[str, ...]
    """What was restored, such as ``"optimizer"`` and ``"components['ema']"``."""
    caveats: tuple[str, ...] = ()
    """Each reason why training on from here may differ from the saved run."""
    config_changes: tuple[str, ...] = ()
    """Each config value that differs from the stored one, as ``key: old -> new``."""


@dataclass
class Restore:
    """One load into ``live`` from the checkpoint at ``path``. Its methods are collectives."""

    live: LiveState
    ranks: Ranks
    path: str
    strict: bool
    _undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _restored: list[str] = field(default_factory=list)
    _caveats: list[str] = field(default_factory=list)

    def check_weights(self, weights: Mapping[str, Any], skipped: Mapping[str, str]) -> None:
        model.plan(self.live, self.ranks, weights, skipped, self.path, self.strict)

    def weights(self, weights: Mapping[str, Any], skipped: Mapping[str, str]) -> LoadReport:
        plan = model.plan(self.live, self.ranks, weights, skipped, self.path, self.strict)
        self.ranks.together(plan.apply)
        return LoadReport(self.path, (model.describe(plan, skipped),), model.caveats(plan))

    def everything(
        self, weights: Mapping[str, Any], stored: StoredState, *, foreign: bool = False, lacking: Sequence[str] = ()
    ) -> LoadReport:
        """``stored`` has been through ``fitted``. Another tool's file is ``foreign``, and may lack anything."""
        live, ranks = self.live, self.ranks
        self._caveats += [f"the checkpoint lacks {name}" for name in lacking]
        own = ranks.together(lambda: _own_state(stored, live, ranks))
        weights = set_metadata(OrderedDict({**weights, **own.buffers}), metadata_of(weights))
        plan = model.plan(live, ranks, weights, stored.skipped, self.path, self.strict)
        self.strict &= not foreign
        restore_found = ranks.together(lambda: live.run.audit.read(stored, own, self.path) if live.run.audit else list)
        with self._undo:
            ranks.together(lambda: self._objects(stored, own))
            # The model goes last: its load is checked already, and undoing it would take a copy of it.
            ranks.together(plan.apply)
            self._undo.pop_all()
        self._restored += restore_found()
        ranks.together(lambda: gradients.restore(live, {**stored.gradients, **own.gradients}, own.zero_gradients))
        replicas.restore_sync_flags(live.model, own.ddp_syncs_buffers)
        if stored.progress.step:
            optimizers.mark_all_as_stepped(live)
        if foreign and own.random is None:
            self._caveats.append("the checkpoint lacks random state")
        self._caveats += platform.caveats(live.model, own.platform)
        caveats = _from_all_ranks([*model.caveats(plan), *self._caveats], ranks)
        caveats += [] if foreign else replicas.caveats(live.model, stored, ranks)
        changes = config_changes(stored.config, live.config) if stored.config and live.config is not None else []
        restored = (model.describe(plan, stored.skipped), *self._restored)
        return LoadReport(self.path, restored, tuple(caveats), tuple(changes))

    def _objects(self, stored: StoredState, own: RankState) -> None:
        live, resharded = self.live, _is_resharded(stored, self.ranks)
        self._undo.callback(random_state.restore, random_state.capture())
        self._check_kinds(stored)
        self._section(
            "parameters", optimizers.loose_parameters(live, optimizers.parameters_of(live)), stored.parameters
        )
        if not stored.optimizer_left_out:
            self._section("optimizer", live.optimizers, stored.optimizer, optimizers.restore)
        elif live.optimizers:
            self._caveats.append("saved with save_optimizers=False, so the optimizer starts afresh")
        for argument, targets, states in (
            ("lr_scheduler", live.schedulers, stored.lr_scheduler),
            ("components", live.components, stored.components),
            ("hooks", live.run.hooks, stored.hooks),
        ):
            self._section(argument, targets, objects.placed(states, argument, stored.on_device, live.model))
        if own.random is not None or not resharded:
            states = objects.placed(own.components, "components", own.on_device, live.model)
            self._section("per_rank_components", live.per_rank_components, states)
        if own.random is not None:
            random_state.restore(own.random)
            self._restored.append("random state")
        if live.run.position is not None:
            live.run.position.resume(plain.decode(own.position), stored.progress, resharded=resharded)
            self._restored += ["data position"] if own.position else []

    def _check_kinds(self, stored: StoredState) -> None:
        for name, kind in optimizers.kinds(self.live).items():
            if (stored_kind := stored.kinds.get(name, kind)) != kind:
                problem = f"the stored {name} is a {stored_kind}, and this one is a {kind}"
                if self.strict:
                    raise MismatchError(f"Cannot load {self.path}: {problem}. {optimizers.WEIGHTS_ALONE}")
                self._caveats.append(problem)

    def _section(
        self,
        argument: str,
        targets: Mapping[str, Stateful],
        states: Mapping[str, Any],
        restore: Callable[[Any, Any, contextlib.ExitStack], None] = objects.restore,
    ) -> None:
        problems = [f"the checkpoint lacks {label(argument, name)}" for name in targets if name not in states]
        problems += [f"nothing takes the stored {label(argument, name)}" for name in states if name not in targets]
        # Hooks come and go with the config, and that is no reason to refuse a resume.
        if problems and self.strict and argument != "hooks":
            raise MismatchError(
                f"Cannot load {self.path}: {'; '.join(problems)}. Pass the same objects as when it was saved, "
                "or strict=False to load those that match."
            )
        self._caveats += problems
        for name in [name for name in targets if name in states]:
            try:
                restore(targets[name], plain.decode(states[name]), self._undo)
            except TrainhooksError:
                raise
            except Exception as error:
                raise MismatchError(
                    f"Cannot load {self.path}: {label(argument, name)} refused its state: {error!r}"
                ) from error
            self._restored.append(label(argument, name))


def needs_every_rank(stored: StoredState, live: LiveState, ranks: Ranks) -> bool:
    """Whether this rank's state has to be made from that of all the saved ranks, and not from its own alone."""
    return _is_resharded(stored, ranks) or gradients.need_averaging(live, stored.ranks)


def _is_resharded(stored: StoredState, ranks: Ranks) -> bool:
    return len(stored.ranks) != ranks.world_size


def _own_state(stored: StoredState, live: LiveState, ranks: Ranks) -> RankState:
    """This rank's part, in tensors of its own."""
    own = (stored.ranks[ranks.rank] if ranks.rank < len(stored.ranks) else None) or RankState()
    if _is_resharded(stored, ranks):
        first = next(filter(None, stored.ranks))
        # What decides on collectives has to be the same on all ranks, the new ones included.
        own = replace(
            own, position=first.position, zero_gradients=first.zero_gradients, buffers={}, ddp_syncs_buffers=()
        )
    if needs_every_rank(stored, live, ranks):
        own = replace(own, gradients=gradients.averaged(stored.ranks))
    # The buffers are copied into the model's own.
    return RankState(**{**plain.map_tensors(vars(replace(own, buffers={})), torch.clone), "buffers": own.buffers})


def _from_all_ranks(own: list[str], ranks: Ranks) -> list[str]:
    """Only the leader's report is logged, so it has to speak for every rank."""
    lists = ranks.gather_all(own)
    merged = []
    for caveat in dict.fromkeys(caveat for caveats in lists for caveat in caveats):
        where = [rank for rank, caveats in enumerate(lists) if caveat in caveats]
        merged.append(caveat if len(where) == len(lists) else f"on ranks {where}, {caveat}")
    return merged
