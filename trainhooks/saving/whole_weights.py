"""Complete weights from a checkpoint that is partial or sharded."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch

from trainhooks import storage
from trainhooks.errors import MismatchError
from trainhooks.folder import outputs
from trainhooks.folder.catalogue import Record
from trainhooks.formats import plain
from trainhooks.formats.lazy import Deferred, LazyWeights
from trainhooks.layouts.codec import Codec
from trainhooks.layouts.loose import read_output
from trainhooks.layouts.pair import gathered
from trainhooks.layouts.reader import Reader, is_spread
from trainhooks.ranks import Ranks
from trainhooks.saving.component_weights import ComponentWeights
from trainhooks.state.frozen_base import base_values
from trainhooks.state.live import LiveState
from trainhooks.tensors.fingerprints import fingerprint
from trainhooks.tensors.identity import identity, is_dtensor
from trainhooks.tensors.names import metadata_of, set_metadata, unwrapped_state_dict
from trainhooks.weights.loading import plan_load


def write_whole(
    codec: Codec,
    record: Record,
    live: LiveState,
    ranks: Ranks,
    component: ComponentWeights | None,
    write: Callable[[LazyWeights], object],
) -> None:
    """Have the leader ``write`` the checkpoint's weights, with the frozen base put back. A collective.

    Each tensor is put together when its turn comes, from the files or from the ranks' shards.
    """
    with contextlib.ExitStack() as stack:
        reader, deferred = Reader(record, stack, codec), Deferred()
        skipped = ranks.on_leader(lambda: dict(reader.skipped()))
        base = ranks.together(lambda: base_values(live.model, skipped, live.base, record.path))
        held = unwrapped_state_dict(live.model)

        def gather(name: str) -> Any:
            return gathered(base[ranks.broadcast(name)], ranks)

        def lead() -> None:
            sharded = {
                name: deferred.add(item, partial(gather, name)) for name, item in base.items() if is_dtensor(item)
            }
            whole = _in_order(_stored(reader, deferred), {**base, **sharded}, held)
            whole = whole if component is None else component.in_place_of(whole, reader, deferred)
            in_memory = {name: value for name, value in whole.items() if not getattr(value, "is_meta", False)}
            outline = {**whole, **plain.encode(in_memory, "model")}
            write(set_metadata(LazyWeights(outline, deferred.fetch), metadata_of(whole)))
            ranks.broadcast("")

        def follow() -> None:
            while name := ranks.broadcast(""):
                gathered(base[name], ranks)

        ranks.together(lead if ranks.is_leader else follow)


def _stored(reader: Reader, deferred: Deferred) -> Mapping[str, Any]:
    if not is_spread(reader.record):
        return reader.weights()
    lazy = reader.lazy_weights()
    tied = {id(lazy.outline[name]): deferred.add(lazy.outline[name], partial(lazy.get, name)) for name in lazy.unread()}
    outline = OrderedDict((name, tied.get(id(value), value)) for name, value in lazy.outline.items())
    return set_metadata(outline, metadata_of(lazy))


def _in_order(stored: Mapping[str, Any], base: Mapping[str, Any], held: Mapping[str, Any]) -> Mapping[str, Any]:
    """Both sets of values, in the order and with the ties of the live model's."""
    values = {**stored, **base}
    tied: dict[Hashable, Any] = {}
    whole = OrderedDict(
        (name, tied.setdefault(identity(value), values[name]) if isinstance(value, torch.Tensor) else values[name])
        for name, value in held.items()
        if name in values
    )
    whole.update({name: value for name, value in values.items() if name not in whole})
    return set_metadata(whole, metadata_of(stored))


def put_back_base(codec: Codec, record: Record, live: LiveState, ranks: Ranks) -> None:
    """Return the tensors that an older checkpoint left out to what they were then, so that it can be loaded."""
    if not record.manifest.skipped:
        return
    with contextlib.ExitStack() as stack:
        reader = Reader(record, stack, codec)
        reader.open_everywhere(ranks, all_state=False)
        skipped = ranks.together(reader.skipped)
    try:
        base = ranks.together(lambda: base_values(live.model, skipped, live.base, record.path))
    except MismatchError:
        # A fork may train what its parent had frozen. Its output was made whole before it did.
        if (base := ranks.on_leader(lambda: _from_output(codec, record, skipped))) is None:
            raise
    ranks.together(lambda: plan_load(live.model, base, strict=False).apply())


def _from_output(codec: Codec, record: Record, skipped: Mapping[str, str]) -> Any:
    """The tensors that a checkpoint left out, if one of its run's outputs still has them. Else None."""
    for name in outputs.output_names(record.manifest.retention):
        folder = storage.join(storage.parent(record.path), name)
        if outputs.output_source(folder) == record.name:
            weights = read_output(folder, codec, trusted=False, mapped=False) or {}
            if all(key in weights and fingerprint(weights[key]) == skipped[key] for key in skipped):
                return {key: weights[key] for key in skipped}
    return None
