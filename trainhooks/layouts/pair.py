"""The default layout: one file for the model and one for the trainer state, both written by the leader."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trainhooks import storage
from trainhooks.formats import plain, trainer_state
from trainhooks.formats.manifest import MODEL, TRAINER_STATE, StoredFile
from trainhooks.formats.trainer_state import StoredState
from trainhooks.layouts import stages
from trainhooks.layouts.codec import is_overridden
from trainhooks.layouts.layout import Layout, Written, write_file
from trainhooks.layouts.side_by_side import side_by_side
from trainhooks.layouts.snapshot import Snapshot
from trainhooks.ranks import Ranks
from trainhooks.tensors.health import is_finite, model_sample
from trainhooks.tensors.identity import identity, is_dtensor, on_mesh


class PairLayout(Layout):
    def arrange(self, snapshot: Snapshot) -> Snapshot:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return snapshot
        keeps = stages.leads_stage(snapshot)
        whole = stages.with_all_weights(snapshot.transformed(partial(gathered, ranks=snapshot.ranks, keeps=keeps)))
        if snapshot.ranks.is_leader:
            return whole
        # The other ranks stage only their own state, and what the manifest's draft needs.
        facts = StoredState(whole.trainer.progress, skipped=whole.trainer.skipped, metrics=whole.trainer.metrics)
        return replace(whole, model={}, trainer=facts, own=replace(whole.own, stage=stages.stage_tree(whole)))

    def suffixes(self, ranks: Ranks) -> list[str]:
        return [self.codec.model_suffix, self.codec.trainer_state_suffix]

    def write_shared(self, snapshot: Snapshot, prefix: str) -> Written:
        if not snapshot.ranks.is_leader:
            return Written([])
        codec = self.codec
        self.check(snapshot.model)

        def write_model() -> Written:
            save = partial(codec.save_model_state, snapshot.model)
            file = write_file(snapshot, prefix, codec.model_suffix, MODEL, save)
            return Written([file], is_finite(snapshot.model, snapshot.buffers))

        def write_trainer_state() -> StoredFile:
            tree = trainer_state.encode(replace(snapshot.trainer, model_sample=model_sample(snapshot.model)))
            save = partial(codec.save_trainer_state, tree)
            return write_file(snapshot, prefix, codec.trainer_state_suffix, TRAINER_STATE, save)

        is_ours = not any(is_overridden(codec, f"save_{part}_state") for part in ("model", "trainer"))
        if snapshot.is_staged and is_ours and storage.is_local(prefix):
            # One core keeps up with a disk. Two would take turns at the GIL, with each other and with training.
            model, trainer = write_model(), write_trainer_state()
        else:
            model, trainer = side_by_side(write_model, write_trainer_state, snapshot.cancelled)
        return Written([*model.files, trainer], model.finite)


def gathered(tree: Any, ranks: Ranks, *, keeps: bool = False) -> Any:
    """The tree with each sharded tensor whole on the CPU of the leader and of each rank that ``keeps``. A collective.

    The other ranks get None in its place.
    """
    done: dict[Hashable, torch.Tensor | None] = {}

    def gather(tensor: torch.Tensor) -> torch.Tensor | None:
        if not is_dtensor(tensor):
            return tensor
        if (key := identity(tensor)) not in done:
            whole = on_mesh(tensor).full_tensor()
            done[key] = whole.cpu() if keeps or ranks.is_leader else None
        return done[key]

    with torch.no_grad():
        return plain.map_tensors(tree, gather)
