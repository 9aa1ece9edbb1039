"""Tell which tensors are one and the same, and fit whole tensors to sharded ones."""

import sys
import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from trainhooks.compat.torch_tensors import local_shard, storage_id
from trainhooks.compat.training import with_local_part
from trainhooks.compat.versions import sliced_like

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_ORDINARY = frozenset({torch.Tensor, torch.nn.Parameter})
_MESHES: weakref.WeakKeyDictionary[Any, Sequence[int]] = weakref.WeakKeyDictionary()


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    """Whether this is a DTensor, without the slow import where nobody has made one."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(value, kind)


def is_dense(value: Any) -> bool:
    """Whether this is an ordinary strided tensor: not sparse, quantized, lazy or of a subclass."""
    return type(value) in _ORDINARY and value.layout is torch.strided and not (value.is_quantized or value.is_nested)


def lies_in_order(tensor: torch.Tensor) -> bool:
    """Whether it is on the CPU, and its memory holds its values in order and nothing else."""
    return is_dense(tensor) and tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def local_part(value: Any) -> Any:
    """This rank's shard of a DTensor; any other value as it is."""
    return local_shard(value) if type(value) not in _ORDINARY and is_dtensor(value) else value


def on_mesh(sharded: "DTensor") -> "DTensor":
    """Fit for a collective: an offloaded shard goes to the mesh's device, since NCCL takes none on the CPU."""
    return with_local_part(sharded, local_shard(sharded).detach().to(sharded.device_mesh.device_type))


def mesh_ranks(sharded: "DTensor") -> Sequence[int]:
    """The ranks that hold this tensor between them. Neighbours come as a range, however many they are."""
    if (found := _MESHES.get(mesh := sharded.device_mesh)) is None:
        ranks = sorted(mesh.mesh.flatten().tolist())
        found = _MESHES[mesh] = span if len(span := range(ranks[0], ranks[-1] + 1)) == len(ranks) else tuple(ranks)
    return found


def memory_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that are views of one storage, while they live."""
    local = tensor if type(tensor) in _ORDINARY else local_part(tensor)
    return storage_id(local.untyped_storage()) if is_dense(local) else id(tensor)


def identity(value: object) -> Hashable:
    """Equal for tied tensors, also after `detach`. It holds only while the value is alive."""
    local = local_part(value)
    if not is_dense(local):
        return id(value)
    # The storage object, not its address: empty shards all have address 0, and every rank must find the same ties.
    storage = storage_id(local.untyped_storage())
    return storage, local.storage_offset(), local.shape, local.stride(), local.dtype, local.is_conj(), local.is_neg()


class Ties:
    """Finds the tied ones among dense tensors. Most have a storage to themselves, and need no ``identity``."""

    def __init__(self) -> None:
        self._first: dict[int, tuple[str, torch.Tensor]] = {}
        self._later: dict[Hashable, str] = {}

    def earlier(self, name: str, tensor: torch.Tensor) -> str | None:
        """The first name under which this very tensor was met, if it was."""
        first, other = self._first.setdefault(storage_id(tensor.untyped_storage()), (name, tensor))
        if first == name:
            return None
        self._later.setdefault(identity(other), first)
        return None if (found := self._later.setdefault(identity(tensor), name)) == name else found


def like(value: Any, receiver: object) -> Any:
    """This rank's slice of a whole tensor, as a new DTensor laid out like `receiver`. No collective is run.

    Any other value comes back as it is: a DTensor, one for a plain receiver, or one of another shape than the
    receiver's, such as an optimizer's step count.
    """
    if not is_dtensor(receiver) or not isinstance(value, torch.Tensor) or is_dtensor(value):
        return value
    if value.shape != receiver.shape:
        return value
    sliced: Any = sliced_like(value.detach(), receiver)
    # The slice may be a view of a memory-mapped file. It is on the mesh's device, and an offloaded receiver is not.
    place = sliced.device if receiver.is_meta else local_shard(receiver).device
    return with_local_part(sliced, local_shard(sliced).to(place, copy=True))
