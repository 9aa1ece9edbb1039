"""What other libraries keep on a model or an optimizer for their own use, which the audit must leave alone.

None of it is the job's state: it describes this process, or is built again by the next one.
"""

from __future__ import annotations

import random
import types
from typing import Any

import numpy as np
import torch

# The tables of hooks, parameters, buffers and children. The audit reads the last three through `torch_modules`.
_MODULE = frozenset(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl", "_is_hf_initialized"}
_OPTIMIZER = frozenset(name for name in vars(torch.optim.SGD([torch.empty(0)])) if name.startswith("_"))

# By the name of a base class, so that no library is imported only to find that it is unused.
_ATTRIBUTES = {
    "Module": _MODULE,
    "Optimizer": _OPTIMIZER | {"_opt_called", "_warned_capturable_if_run_uncaptured"},
    "RNNBase": frozenset({"_flat_weights", "_flat_weight_refs"}),
    "LightningModule": frozenset({"_current_fx_name", "_metric_attributes"}),
    # Its state is consolidated for a save, and the rest is how it spreads that over this launch's ranks.
    "ZeroRedundancyOptimizer": None,
    "ScriptModule": _MODULE | {"_c", "_concrete_type", "forward"},
}
# FSDP2 and the other composable APIs keep their state under names with a random ending.
PREFIXES = ("__composable_api", "_is_fsdp_managed", "_fsdp_")


def own_attributes(kind: type) -> frozenset[str] | None:
    """The attributes that this class's libraries keep for themselves. None stands for all of them."""
    bases = [
        base.__name__
        for base in kind.__mro__
        if base.__module__.startswith(("torch.", "lightning.", "pytorch_lightning."))
    ]
    tables = [_ATTRIBUTES[name] for name in bases if name in _ATTRIBUTES]
    return None if None in tables else frozenset().union(*filter(None, tables))


def is_schedulers_patch(value: object) -> bool:
    """Whether this is what a scheduler puts in the place of its optimizer's ``step``, to learn of the calls."""
    # The mark alone would not do: functools.wraps copies it to a wrapper of the script's.
    is_marked = type(value) is types.FunctionType and "_wrapped_by_lr_sched" in vars(value)
    return is_marked and value.__globals__ is vars(torch.optim.lr_scheduler)  # type: ignore[attr-defined]


def global_generators() -> tuple[Any, ...]:
    """The objects behind `random.random`, `numpy.random.rand` and `torch.rand`, whose state a run saves anyway."""
    return random._inst, np.random.mtrand._rand, torch.default_generator
