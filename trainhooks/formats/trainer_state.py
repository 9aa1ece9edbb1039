"""The schema of the trainer-state file: one pair of records, for writing it and for reading it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

from trainhooks.errors import FormatError
from trainhooks.formats.long_lists import unpacked
from trainhooks.formats.manifest import FORMAT_VERSION, NewerFormatError, Progress

# The name of an optimizer or a scheduler that was not given in a mapping.
SOLE = ""


class Stage(TypedDict):
    """Ranks that hold one state between them, of which the first stores it; and the key of each name of their model."""

    ranks: list[int]
    keys: dict[str, str]


@dataclass(frozen=True)
class RankState:
    """What is one rank's own. docs/format.md describes each field."""

    random: dict[str, Any] | None = None
    position: dict[str, Any] | None = None
    components: Mapping[str, Any] = field(default_factory=dict)
    on_device: Sequence[str] = ()
    gradients: Mapping[str, Any] = field(default_factory=dict)
    zero_gradients: Sequence[str] = ()
    buffers: Mapping[str, Any] = field(default_factory=dict)
    ddp_syncs_buffers: Sequence[bool] = ()
    ddp_buckets: Mapping[str, Any] = field(default_factory=dict)
    platform: Mapping[str, str] = field(default_factory=dict)
    audit: Mapping[str, Any] | None = None
    changed_tensors: Mapping[str, Any] = field(default_factory=dict)
    built_dtypes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    resized: Sequence[Any] = ()
    kept_objects: Sequence[Any] = ()
    same_objects: Sequence[Any] = ()
    views: Sequence[Any] = ()
    stage: Mapping[str, Any] | None = None
    drifted: Sequence[Any] = ()


@dataclass(frozen=True)
class StoredState:
    """What all ranks share, with its values encoded. In ``ranks``, None stands for a rank with a file of its own."""

    progress: Progress = field(default_factory=Progress)
    optimizer: Mapping[str, Any] = field(default_factory=dict)
    lr_scheduler: Mapping[str, Any] = field(default_factory=dict)
    components: Mapping[str, Any] = field(default_factory=dict)
    hooks: Mapping[str, Any] = field(default_factory=dict)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    gradients: Mapping[str, Any] = field(default_factory=dict)
    skipped: Mapping[str, str] = field(default_factory=dict)
    ranks: tuple[RankState | None, ...] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)
    config: Mapping[str, Any] | None = None
    kinds: Mapping[str, str] = field(default_factory=dict)
    optimizer_parameters: Mapping[str, Mapping[str, list[int]]] = field(default_factory=dict)
    optimizer_left_out: bool = False
    added_groups: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    on_device: Sequence[str] = ()
    model_sample: str | None = None
    stages: Sequence[Stage] = ()
    # A sharded model's folder has no place for these two.
    module_versions: Mapping[str, Any] | None = None
    ties: Mapping[str, str] = field(default_factory=dict)


# A lone optimizer or scheduler is stored bare, ready for its own load_state_dict.
_BARE = ("optimizer", "lr_scheduler")
_SECTIONS = ("components", "hooks", "parameters", "gradients", "skipped")
# Every other field is a key of "meta". One that an older file lacks takes its default.
_META = tuple(name for name in vars(StoredState()) if name not in (*_BARE, *_SECTIONS, "progress", "ranks"))


def encode(state: StoredState) -> dict[str, Any]:
    fields = vars(state)
    meta = {"format_version": FORMAT_VERSION, **asdict(state.progress), **{name: fields[name] for name in _META}}
    return {
        **{name: fields[name].get(SOLE, fields[name]) for name in _BARE},
        **{name: fields[name] for name in _SECTIONS},
        "ranks": [own and encode_rank(own) for own in state.ranks],
        "meta": meta | {f"{name}_names": list(fields[name]) for name in _BARE},
    }


def encode_rank(own: RankState) -> dict[str, Any]:
    return dict(vars(own))


def is_ours(tree: Any) -> bool:
    meta = tree.get("meta") if isinstance(tree, Mapping) else None
    return isinstance(meta, Mapping) and "format_version" in meta and "optimizer_names" in meta


def parse(tree: Any, name: str) -> StoredState:
    tree = unpacked(tree)
    try:
        meta = tree["meta"]
        if meta["format_version"] > FORMAT_VERSION:
            raise NewerFormatError(f"{name} has format version {meta['format_version']}. Upgrade trainhooks.")
        fields: dict[str, Any] = {
            key: {SOLE: tree[key]} if list(meta[f"{key}_names"]) == [SOLE] else tree[key] for key in _BARE
        }
        fields |= {key: tree[key] for key in _SECTIONS} | {key: meta[key] for key in _META if key in meta}
        ranks = tuple(None if own is None else parse_rank(own, name) for own in tree["ranks"])
        return StoredState(Progress(meta["epoch"], meta["step"], meta["batch"]), ranks=ranks, **fields)
    except (KeyError, TypeError) as error:
        raise FormatError(f"{name} does not hold a trainer state of trainhooks ({error!r}).") from error


def parse_rank(tree: Any, name: str) -> RankState:
    try:
        return RankState(**unpacked(tree))
    except TypeError as error:
        raise FormatError(f"{name} does not hold a rank's state ({error!r}).") from error
