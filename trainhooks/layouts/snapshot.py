"""A checkpoint that is yet to be written, and the one place where its manifest is put together."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from trainhooks.folder.catalogue import Record
from trainhooks.formats.manifest import Manifest, Origin, Retention, StoredFile
from trainhooks.formats.pieces import Cut
from trainhooks.formats.trainer_state import RankState, StoredState
from trainhooks.layouts.access import SharedFolders
from trainhooks.ranks import Ranks


@dataclass(frozen=True)
class Occasion:
    """What a run says about a save. A save by hand has the defaults."""

    epoch_end: bool = False
    reasons: tuple[str, ...] = ()
    pinned: bool = False
    retention: Retention = field(default_factory=Retention)
    origin: Origin = field(default_factory=Origin)
    created_ns: int = field(default_factory=time.time_ns)
    # The manifests of earlier saves under this name, the newest first. This save takes their place.
    replaced: Sequence[Manifest] = ()
    best_before: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Parts:
    """For a model of which each rank has only pieces. ``ties`` has each later name of a parameter, with its first."""

    cuts: Mapping[str, Cut]
    ties: Mapping[str, str]
    # This rank's part of the state of the engine that has cut them.
    engine: Mapping[str, Any]


@dataclass(frozen=True)
class Snapshot:
    """One rank's share of a checkpoint. Its tensors are the live ones until they are staged."""

    model: Mapping[str, Any]
    trainer: StoredState
    own: RankState
    buffers: frozenset[str]
    ranks: Ranks
    occasion: Occasion = field(default_factory=Occasion)
    folders: SharedFolders = field(default_factory=SharedFolders)
    # What has been made of it. The record is not lost on its way out through a processor's public method.
    committed: list[Record] = field(default_factory=list)
    cancelled: threading.Event = field(default_factory=threading.Event)
    parts: Parts | None = None
    # Whether training goes on while it is written.
    is_staged: bool = False

    def transformed(self, change: Callable[[Any], Any]) -> Snapshot:
        """``change`` gets all the values as one tree, so that it sees which tensors are tied."""
        values = (self.model, vars(self.trainer), vars(self.own), self.parts and self.parts.engine)
        model, trainer, own, engine = change(values)
        parts = self.parts and replace(self.parts, engine=engine)
        return replace(self, model=model, trainer=StoredState(**trainer), own=RankState(**own), parts=parts)

    def manifest(
        self, files: Sequence[StoredFile] = (), finite: bool = True, readers: Mapping[str, str] | None = None
    ) -> Manifest:
        occasion = self.occasion
        # A name that is saved again must not lose the score, the reason or the pin that earned it its place.
        earlier = occasion.replaced[0] if occasion.replaced else Manifest()
        return Manifest(
            progress=self.trainer.progress,
            epoch_end=occasion.epoch_end,
            created_ns=occasion.created_ns,
            metrics={**earlier.metrics, **self.trainer.metrics},
            best_before=occasion.best_before,
            reasons=tuple(dict.fromkeys((*earlier.reasons, *occasion.reasons))),
            pinned=occasion.pinned or any(manifest.pinned for manifest in occasion.replaced),
            finite=finite,
            skipped=len(self.trainer.skipped),
            world_size=self.ranks.world_size,
            retention=occasion.retention,
            origin=replace(occasion.origin, versions=_versions()),
            readers=readers or {},
            files=tuple(files),
        )


@functools.cache
def _versions() -> dict[str, str]:
    # A source folder on the path has no installed version.
    ours = next((found.version for found in importlib.metadata.distributions(name="trainhooks")), "unknown")
    return {
        "trainhooks": ours,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
    }
