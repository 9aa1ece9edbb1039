"""What may differ between the ranks' copies of a model, and the checks that nothing else does."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from trainhooks.errors import UsageError
from trainhooks.formats import plain
from trainhooks.formats.trainer_state import StoredState
from trainhooks.ranks import Ranks
from trainhooks.tensors.fingerprints import local_fingerprint
from trainhooks.tensors.health import model_sample
from trainhooks.tensors.identity import is_dtensor
from trainhooks.tensors.names import unwrapped_parameters, walk

log = logging.getLogger(__name__)


def capture_sync_flags(model: Module) -> list[bool]:
    """After a pass without sync, DDP's next one leaves each rank's buffers as they are."""
    return [bool(wrapper.require_forward_param_sync) for wrapper in _ddp_wrappers(model)]


def restore_sync_flags(model: Module, flags: Sequence[bool]) -> None:
    for wrapper, syncs in zip(_ddp_wrappers(model), flags, strict=False):
        wrapper.require_forward_param_sync = syncs


def differing_buffers(weights: Mapping[str, Any], buffers: frozenset[str], ranks: Ranks) -> dict[str, Any]:
    """This rank's buffers that are not the leader's, such as unsynchronised BatchNorm statistics."""
    if ranks.world_size == 1:
        return {}
    own = {name: local_fingerprint(item) for name, item in weights.items() if name in buffers and not is_dtensor(item)}
    leaders = ranks.broadcast(own)
    return {name: weights[name] for name, value in own.items() if value != leaders.get(name)}


def caveats(stored: StoredState, ranks: Ranks) -> list[str]:
    if len(stored.ranks) != ranks.world_size:
        return [
            f"saved on {len(stored.ranks)} ranks and resumed on {ranks.world_size}, so the bits will differ: each rank "
            "takes the per-rank state stored under its number, and a rank without any keeps what it started with"
        ]
    return []


def check_same_layout(weights: Mapping[str, Any], shared: StoredState, ranks: Ranks) -> None:
    """Otherwise a save would drop what the leader lacks, or hang in gathering it."""
    if ranks.world_size == 1:
        return
    leaves = plain.leaves({"model": dict(weights), **vars(shared)})
    layout = [*weights, *(f"{plain.describe(path)} (sharded)" for path, value in leaves if is_dtensor(value))]
    if _is_same("\n".join(layout), ranks):
        return
    layouts = [set(names) for names in ranks.gather_all(layout)]
    odd = sorted(set.union(*layouts) - set.intersection(*layouts))
    raise UsageError(
        f"The ranks hold different state: {f'only some have {odd[0]}' if odd else 'its order differs'}. The model "
        "and components must be built alike on all; pass a part that is one rank's own in per_rank_components."
    )


def check_same_parameters(model: Module, ranks: Ranks) -> None:
    if not _is_same(model_sample(unwrapped_parameters(model)), ranks) and ranks.is_leader:
        log.warning(
            "The ranks' parameters differ, and only those of rank %d are saved. Wrap the model in DDP, and change "
            "it alike on all ranks, also in model_weight_initializer.",
            ranks.rank,
        )


def _ddp_wrappers(model: Module) -> list[DistributedDataParallel]:
    return [module for _, module in walk(model) if isinstance(module, DistributedDataParallel)]


def _is_same(text: str, ranks: Ranks) -> bool:
    checksum = zlib.crc32(text.encode())
    highest, lowest = ranks.maximum([checksum, -checksum])
    return highest == -lowest
