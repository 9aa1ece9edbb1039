"""The memory behind a tensor, where torch has no public way to it that serves."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

# Tells storages apart while they live. `data_ptr()` cannot, because it is 0 for every empty one.
storage_id: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
# A DTensor's shard itself. `to_local()` gives a new view, through autograd, at each call.
local_shard: Callable[[Any], torch.Tensor] = attrgetter("_local_tensor")


def pickled_parts(storage: torch.storage.TypedStorage) -> tuple[torch.UntypedStorage, type]:
    """A typed storage's memory, and the class that `torch.save` names for it. The public calls warn of deprecation."""
    return storage._untyped_storage, getattr(torch, storage._pickle_storage_type())
