"""The kernel between MindSpore's names for a layer's tensors and torch's."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Literal

from torch import nn

from trainhooks.compat.torch_modules import NormBase
from trainhooks.errors import UsageError
from trainhooks.tensors.names import resolve_stored_names, unwrapped_state_dict, walk
from trainhooks.weights.mismatches import summarise
from trainhooks.weights.patterns import require_state_dict, subset
from trainhooks.weights.transforms import rename_keys

_NORM = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}
_EMBEDDING = {"weight": "embedding_table"}
_LAYERS = (
    ((NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm), _NORM),
    ((nn.Embedding,), _EMBEDDING),
    ((nn.PReLU,), {"weight": "w"}),
)
_TO_TORCH = {theirs: ours for table in (_NORM, _EMBEDDING) for ours, theirs in table.items()}


class CkptMindSporeKernel:
    """Map layer names `to` "torch" or to "mindspore". Shapes and values stay as they are.

    Towards MindSpore the torch `model` is required, since only a layer's type tells what its `weight` is called
    there. Towards torch it is optional, and protects parameters that the model itself calls `gamma` or `beta`.
    """

    def __init__(self, to: Literal["torch", "mindspore"] = "torch", model: nn.Module | None = None) -> None:
        if to not in ("torch", "mindspore"):
            raise UsageError(f"CkptMindSporeKernel's to must be 'torch' or 'mindspore', not {to!r}.")
        if to == "mindspore" and model is None:
            raise UsageError(
                "CkptMindSporeKernel(to='mindspore') cannot tell an embedding or a norm from a linear layer by name. "
                "Pass the torch model as model=."
            )
        self.to, self.model = to, model

    def __call__(self, state_dict: Mapping[str, Any]) -> OrderedDict[str, Any]:
        require_state_dict(state_dict)
        if self.model is None:
            renamed = _to_torch_by_name(state_dict)
        elif self.to == "torch":
            own = unwrapped_state_dict(self.model)
            renamed = {
                name: new for name, new in _to_torch_by_name(state_dict, lone_gamma=True).items() if name not in own
            }
            renamed |= {theirs: ours for ours, theirs in _mindspore_names(self.model).items()}
        else:
            own = unwrapped_state_dict(self.model)
            plain = resolve_stored_names(state_dict, own)
            if unknown := [name for name in state_dict if plain[name] not in own]:
                raise UsageError(
                    f"CkptMindSporeKernel's model has no {summarise(unknown)}, so their layer types are unknown. "
                    "Run this kernel before any that renames."
                )
            table = _mindspore_names(self.model)
            renamed = {name: table.get(new, new) for name, new in plain.items()}
            # MindSpore's norms do not count batches.
            state_dict = subset(state_dict, (name for name in plain if name.split(".")[-1] != "num_batches_tracked"))
        # Without module versions, torch lets BatchNorm's counter be missing.
        return rename_keys(state_dict, lambda name: renamed.get(name, name), None, action="CkptMindSporeKernel")


def _to_torch_by_name(state_dict: Mapping[str, Any], *, lone_gamma: bool = False) -> dict[str, str]:
    """A `gamma` or `beta` without the other may be a layer scale, which torch models call the same."""
    renamed = {}
    for name in state_dict:
        leaf = name.rpartition(".")[2]
        prefix = name.removesuffix(leaf)
        paired = lone_gamma or (f"{prefix}gamma" in state_dict and f"{prefix}beta" in state_dict)
        if leaf in _TO_TORCH and (paired or leaf not in ("gamma", "beta")):
            renamed[name] = prefix + _TO_TORCH[leaf]
    return renamed


def _mindspore_names(model: nn.Module) -> dict[str, str]:
    return {
        prefix + ours: prefix + theirs
        for prefix, module in walk(model)
        for kinds, table in _LAYERS
        if isinstance(module, kinds)
        for ours, theirs in table.items()
    }
