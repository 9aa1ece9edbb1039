"""Put stored state back into live objects: all of it on every rank, or none."""

from __future__ import annotations

import contextlib
import logging
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trainhooks.data import random_state
from trainhooks.errors import MismatchError
from trainhooks.formats import plain
from trainhooks.formats.trainer_state import RankState, StoredState
from trainhooks.ranks import Ranks
from trainhooks.state.fitting import Fit, fitted
from trainhooks.state.live import LiveState, Stateful, label, scope_of
from trainhooks.state.object_loader import ObjectLoader
from trainhooks.state.parts import buckets, drift, gradients, model, optimizers, platform, replicas
from trainhooks.state.parts.engine_loading import EngineLoad
from trainhooks.state.public_config import config_changes
from trainhooks.state.settings.steering import Steering
from trainhooks.state.structure.tensors import rebuild
from trainhooks.tensors.cloning import quick_clone
from trainhooks.tensors.names import metadata_of, set_metadata

log = logging.getLogger(__name__)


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
    # Takes back all that has been changed so far. It is emptied once nothing can refuse the load any more.
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    engine: EngineLoad | None = None
    _restored: list[str] = field(default_factory=list)
    _caveats: list[str] = field(default_factory=list)

    def fitted(self, stored: StoredState, fit: Fit) -> StoredState:
        """Give the optimizers the groups that the job had added, and make the stored tensors ready for them."""
        if self.live.built is not None:
            self.live.built.add_groups(stored.added_groups, self.undo)
        return fitted(stored, self.live, fit)

    def check_weights(self, weights: Mapping[str, Any], skipped: Mapping[str, str]) -> None:
        model.plan(self.live, self.ranks, weights, skipped, self.path, self.strict)

    def weights(self, weights: Mapping[str, Any], skipped: Mapping[str, str]) -> LoadReport:
        with self.undo:
            self.ranks.together(lambda: model.rebuild_for_weights(self.live, weights, self.undo))
            plan = model.plan(self.live, self.ranks, weights, skipped, self.path, self.strict)
            self.ranks.together(plan.apply)
            self.undo.pop_all()
        return LoadReport(self.path, (model.describe(plan, skipped),), model.caveats(plan))

    def everything(
        self, weights: Mapping[str, Any], stored: StoredState, *, foreign: bool = False, lacking: Sequence[str] = ()
    ) -> LoadReport:
        """``stored`` has been through ``fitted``. Another tool's file is ``foreign``, and may lack anything."""
        live, ranks = self.live, self.ranks
        self._caveats += [f"the checkpoint lacks {name}" for name in lacking]
        own = ranks.together(lambda: _own_state(stored, live, ranks, self.path))
        drifted = ranks.together(lambda: drift.restore(live, weights, stored, own) if own.drifted else {})
        weights = set_metadata(OrderedDict({**weights, **drifted, **plain.decode(own.buffers)}), metadata_of(weights))
        restore_found = ranks.together(lambda: live.run.audit.read(stored, own, self.path) if live.run.audit else list)
        steering = ranks.together(lambda: Steering(live, live.settings, stored) if live.settings else None)
        with self.undo:
            ranks.together(lambda: rebuild(live.model, weights, own.changed_tensors.get("model", {}), self.undo))
            plan = model.plan(live, ranks, weights, stored.skipped, self.path, self.strict)
            self.strict &= not foreign
            loader = ObjectLoader(live, self.path, own, model.recast_parameters(live, weights), self.undo)
            ranks.together(lambda: self._objects(loader, steering.to_load if steering else stored, own))
            # The model goes last: its load is checked already, and undoing it would take a copy of it.
            ranks.together(plan.apply)
            self.undo.pop_all()
        ranks.together(loader.finish)
        if self.engine is not None:
            self._caveats += ranks.together(self.engine.apply)
        if not foreign:
            self._note_unrepaired(ranks.together(lambda: [*model.check(live, plan, weights), *loader.check()]))
            self._caveats += loader.casts()
        self._restored += restore_found()
        if steering is not None:
            self._caveats += ranks.together(steering.finish)
            if steering.taken and ranks.is_leader:
                log.info("override takes this launch's %s.", ", ".join(steering.taken))
        ranks.together(lambda: gradients.restore(live, {**stored.gradients, **own.gradients}, own.zero_gradients))
        replicas.restore_sync_flags(live.model, own.ddp_syncs_buffers)
        if not foreign and not _is_resharded(stored, ranks):
            self._caveats += buckets.restore(live, own.ddp_buckets, ranks)
        if stored.progress.step:
            optimizers.mark_all_as_stepped(live)
        if foreign and own.random is None:
            self._caveats.append("the checkpoint lacks random state")
        self._caveats += platform.caveats(live.model, own.platform)
        caveats = _from_all_ranks([*model.caveats(plan), *self._caveats], ranks)
        caveats += [] if foreign else replicas.caveats(stored, ranks)
        changes = config_changes(stored.config, live.config) if stored.config and live.config is not None else []
        restored = (model.describe(plan, stored.skipped), *self._restored)
        return LoadReport(self.path, restored, tuple(caveats), tuple(changes))

    def _note_unrepaired(self, problems: list[str]) -> None:
        self._caveats += problems
        if (audit := self.live.run.audit) and audit.findings.mode == "error":
            for problem in problems:
                audit.findings.add(problem, f"A resume from {self.path} would not be exact: {problem}.")

    def _objects(self, loader: ObjectLoader, stored: StoredState, own: RankState) -> None:
        live, resharded = self.live, _is_resharded(stored, self.ranks)
        self.undo.callback(random_state.restore, random_state.capture())
        self._check_kinds(stored)
        loose = optimizers.loose_parameters(live, optimizers.parameters_of(live))
        for name in self._matching("parameters", loose, stored.parameters):
            loader.load("parameters", name, loose[name], stored.parameters[name], ())
        if not stored.optimizer_left_out:
            for name in self._matching("optimizer", live.optimizers, stored.optimizer):
                loader.load_optimizer(name, stored.optimizer[name])
        elif live.optimizers:
            self._caveats.append("saved with save_optimizers=False, so the optimizer starts afresh")
        sections = [
            ("lr_scheduler", live.schedulers, stored.lr_scheduler, stored.on_device),
            ("components", live.components, stored.components, stored.on_device),
            ("hooks", live.run.hooks, stored.hooks, stored.on_device),
        ]
        if own.random is not None or not resharded:
            sections.append(("per_rank_components", live.per_rank_components, own.components, own.on_device))
        for argument, targets, states, on_device in sections:
            for name in self._matching(argument, targets, states):
                loader.load(argument, name, targets[name], states[name], on_device)
        if own.random is not None:
            random_state.restore(own.random)
            self._restored.append("random state")
        if live.run.position is not None:
            with loader.blaming("the loader"):
                position = plain.decode(own.position, scope_of(live))
            live.run.position.resume(position, stored.progress, resharded=resharded)
            self._restored += ["data position"] if own.position else []

    def _check_kinds(self, stored: StoredState) -> None:
        for name, kind in optimizers.kinds(self.live).items():
            if (stored_kind := stored.kinds.get(name, kind)) != kind:
                problem = f"the stored {name} is a {stored_kind}, and this one is a {kind}"
                if self.strict:
                    raise MismatchError(f"Cannot load {self.path}: {problem}. {optimizers.WEIGHTS_ALONE}")
                self._caveats.append(problem)

    def _matching(self, argument: str, targets: Mapping[str, Stateful], states: Mapping[str, Any]) -> list[str]:
        """The names that both sides have. Any other is refused, or noted."""
        problems = [f"the checkpoint lacks {label(argument, name)}" for name in targets if name not in states]
        problems += [f"nothing takes the stored {label(argument, name)}" for name in states if name not in targets]
        # Hooks come and go with the config, and that is no reason to refuse a resume.
        if problems and self.strict and argument != "hooks":
            raise MismatchError(
                f"Cannot load {self.path}: {'; '.join(problems)}. Pass the same objects as when it was saved, "
                "or strict=False to load those that match."
            )
        self._caveats += problems
        names = [name for name in targets if name in states]
        self._restored += [label(argument, name) for name in names]
        return names


def needs_every_rank(stored: StoredState, live: LiveState, ranks: Ranks) -> bool:
    """Whether this rank's state has to be made from that of all the saved ranks, and not from its own alone."""
    return _is_resharded(stored, ranks) or gradients.need_averaging(live, stored.ranks)


def _is_resharded(stored: StoredState, ranks: Ranks) -> bool:
    return len(stored.ranks) != ranks.world_size


def _own_state(stored: StoredState, live: LiveState, ranks: Ranks, path: str) -> RankState:
    """This rank's part, in tensors of its own."""
    own = (stored.ranks[ranks.rank] if ranks.rank < len(stored.ranks) else None) or RankState()
    if pending := [*stored.gradients, *own.gradients]:
        gradients.check_flat(live, pending, path, resharded=_is_resharded(stored, ranks))
    if _is_resharded(stored, ranks):
        first = next(filter(None, stored.ranks))
        # What decides on collectives has to be the same on all ranks, the new ones included.
        own = replace(
            own, position=first.position, zero_gradients=first.zero_gradients, buffers={}, ddp_syncs_buffers=()
        )
        own = replace(own, drifted=())
        # The model's tensors are those of the first rank now.
        own = replace(own, changed_tensors={**own.changed_tensors, "model": first.changed_tensors.get("model", {})})
    if needs_every_rank(stored, live, ranks):
        own = replace(own, gradients=gradients.averaged(stored.ranks))
    # The buffers are copied into the model's own.
    return RankState(
        **{**plain.map_tensors(vars(replace(own, buffers={}, stage=None)), quick_clone), "buffers": own.buffers}
    )


def _from_all_ranks(own: list[str], ranks: Ranks) -> list[str]:
    """Only the leader's report is logged, so it has to speak for every rank."""
    lists = ranks.gather_all(own)
    merged = []
    for caveat in dict.fromkeys(caveat for caveats in lists for caveat in caveats):
        where = [rank for rank, caveats in enumerate(lists) if caveat in caveats]
        merged.append(caveat if len(where) == len(lists) else f"on ranks {where}, {caveat}")
    return merged
