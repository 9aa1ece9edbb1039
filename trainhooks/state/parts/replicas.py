"""What may differ between the ranks' copies of one model."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from trainhooks.formats import plain
from trainhooks.formats.trainer_state import StoredState
from trainhooks.ranks import Ranks
from trainhooks.tensors.fingerprints import local_fingerprint
from trainhooks.tensors.identity import is_dtensor
from trainhooks.tensors.names import Anatomy, unwrapped_parameters, walk
from trainhooks.weights.transforms import is_extra_state


def capture_sync_flags(anatomy: Anatomy) -> list[bool]:
    """After a pass without sync, DDP's next one leaves each rank's buffers as they are."""
    return [bool(wrapper.require_forward_param_sync) for wrapper in _ddp_wrappers(anatomy)]


def restore_sync_flags(model: Module, flags: Sequence[bool]) -> None:
    for wrapper, syncs in zip(_ddp_wrappers(Anatomy(model)), flags, strict=False):
        wrapper.require_forward_param_sync = syncs


def may_differ(name: str, value: Any, buffers: frozenset[str]) -> bool:
    """Whether this is a buffer or extra state that is not sharded, of which each replica may have its own."""
    is_unlearned = name in buffers or is_extra_state(name) or not isinstance(value, Tensor)
    return is_unlearned and not any(is_dtensor(tensor) for _, tensor in plain.tensors(value))


def differing_buffers(weights: Mapping[str, Any], buffers: frozenset[str], ranks: Ranks) -> dict[str, Any]:
    """This rank's buffers and extra state that are not the leader's, such as unsynchronised BatchNorm statistics."""
    if ranks.world_size == 1:
        return {}
    own = {name: local_fingerprint(item) for name, item in weights.items() if may_differ(name, item, buffers)}
    leaders = ranks.broadcast(own)
    return {name: weights[name] for name, value in own.items() if value != leaders.get(name)}


def caveats(stored: StoredState, ranks: Ranks) -> list[str]:
    if len(stored.ranks) != ranks.world_size:
        return [
            f"saved on {len(stored.ranks)} ranks and resumed on {ranks.world_size}, so the bits will differ: each rank "
            "takes the per-rank state stored under its number, and a rank without any keeps what it started with"
        ]
    return []


def replicated_names(model: Module) -> set[str]:
    """The parameters that a DDP wrapper keeps alike on all the ranks of the job."""
    names: set[str] = set()
    for prefix, module in walk(model):
        if isinstance(module, DistributedDataParallel) and module.process_group.size() == dist.get_world_size():
            ignored = {
                id(value) for name, value in module.module.named_parameters() if name in module.parameters_to_ignore
            }
            names.update(
                prefix + name for name, value in unwrapped_parameters(module).items() if id(value) not in ignored
            )
    return names


def _ddp_wrappers(anatomy: Anatomy) -> list[DistributedDataParallel]:
    return anatomy.of_kind(lambda kind: issubclass(kind, DistributedDataParallel))


def is_same(text: str, ranks: Ranks) -> bool:
    """Whether every rank has this text. One small collective."""
    checksum = zlib.crc32(text.encode())
    highest, lowest = ranks.maximum([checksum, -checksum])
    return highest == -lowest
