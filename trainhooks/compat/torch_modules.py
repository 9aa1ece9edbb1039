"""What a torch module keeps in private: its tables of tensors and children, its load hooks, its wrappers' names.

The public iterators leave out the second names of a shared module, and are several times slower than the tables, which
every save and load walks. No public call tells whether a module runs code of its own to load.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.batchnorm import _NormBase

StateT = TypeVar("StateT", bound=Mapping[Any, Any])

# The base of every BatchNorm and InstanceNorm.
NormBase = _NormBase

# The attribute in which each wrapper holds its module. Wrappers go by name, because importing dynamo or FSDP only to
# find that they are unused takes seconds.
WRAPPED_CHILD = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
# These wrappers take their own name out of a state dict, and put it back on loading.
HIDDEN_CHILDREN = frozenset({"_checkpoint_wrapped_module", "_fsdp_wrapped_module"})

child_table: Callable[[Module], Mapping[str, Module | None]] = attrgetter("_modules")
parameter_table: Callable[[Module], Mapping[str, Parameter | None]] = attrgetter("_parameters")
buffer_table: Callable[[Module], Mapping[str, Tensor | None]] = attrgetter("_buffers")
unsaved_buffers: Callable[[Module], set[str]] = attrgetter("_non_persistent_buffers_set")

_HOOK_TABLES = [(stage, f"_{stage}_hooks") for stage in ("forward_pre", "forward", "backward_pre", "backward")]
_FSDP2 = "torch.distributed.fsdp._fully_shard"
# `load_weights` does the work of these hooks and loaders itself.
_UNDERSTOOD_HOOKS = (_FSDP2, "torch.distributed.algorithms._checkpoint", "torch.nn.modules.lazy")
_UNDERSTOOD_LOADERS = (Module._load_from_state_dict, NormBase._load_from_state_dict)


def has_own_loading(module: Module, is_root: bool) -> bool:
    """Whether loading this module takes more than copying its tensors."""
    if getattr(module._load_from_state_dict, "__func__", None) not in _UNDERSTOOD_LOADERS:
        return True
    # As in torch, an overridden `load_state_dict` counts only on the model itself.
    if is_root and getattr(module.load_state_dict, "__func__", None) is not Module.load_state_dict:
        return True
    hooks = (*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values())
    return not all(_origin(hook).startswith(_UNDERSTOOD_HOOKS) for hook in hooks)


def has_own_saving(module: Module) -> bool:
    """Whether this module's state dict may have keys besides its tensors and its extra state."""
    return getattr(module._save_to_state_dict, "__func__", None) is not Module._save_to_state_dict


def forward_hook_count(module: Module) -> int:
    """Pruning and the like work through such hooks, which no state dict shows."""
    return len(module._forward_pre_hooks) + len(module._forward_hooks)


def _origin(hook: object) -> str:
    return getattr(getattr(hook, "hook", hook), "__module__", None) or ""


def metadata_of(state_dict: object) -> Mapping[str, Any] | None:
    """The module versions that torch keeps beside a state dict, by module path."""
    metadata = getattr(state_dict, "_metadata", None)
    return metadata if isinstance(metadata, Mapping) else None


def set_metadata(state_dict: StateT, metadata: Mapping[str, Any] | None) -> StateT:
    """Attach module versions to an OrderedDict, if there are any, and return it."""
    if metadata is not None:
        vars(state_dict)["_metadata"] = OrderedDict(metadata)
    return state_dict


def call_hooks(module: Module) -> dict[str, list[Any]]:
    """The hooks that run with a layer's passes, for the stages that have any. torch has no public way to list them."""
    tables = vars(module)
    return {stage: list(table.values()) for stage, name in _HOOK_TABLES if (table := tables.get(name))}
