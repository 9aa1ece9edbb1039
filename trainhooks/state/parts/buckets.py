"""DDP's gradient buckets. A sum over three ranks or more rounds by their layout, so a resume has to take it over."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from trainhooks.compat.ddp_buckets import Buckets, has_buckets, hook_states, moves_buckets
from trainhooks.ranks import Ranks
from trainhooks.state.live import LiveState, stateful_objects
from trainhooks.state.wrappers import as_given
from trainhooks.tensors.names import walk

_References = list[weakref.ref[DistributedDataParallel]]
# The search for wrappers walks the whole heap, so the saves of a launch share one.
_IN_PROCESS: weakref.WeakKeyDictionary[LiveState, _References] = weakref.WeakKeyDictionary()


def capture(live: LiveState, ranks: Ranks) -> dict[str, Any]:
    """A record for each wrapper. The layout is in that of its group's first rank, whose own DDP gives to all."""
    if ranks.world_size == 1:
        return {}
    if live not in _IN_PROCESS:
        _IN_PROCESS[live] = _find_all()
    records = {}
    for name, wrapper in _wrappers(live, _IN_PROCESS[live]).items():
        leads = moves_buckets(wrapper) and wrapper.process_group.rank() == 0
        if (leads or wrapper.gradient_as_bucket_view) and (buckets := Buckets.of(wrapper)):
            records[name] = {
                **({"layout": buckets.next_layout(), "cap": wrapper.bucket_bytes_cap} if leads else {}),
                "views": [number for number, place in buckets.places() if _is_at(buckets, number, place)],
            }
    return records


def restore(live: LiveState, records: Mapping[str, Any], ranks: Ranks) -> list[str]:
    """A collective, for after the gradients are back. It returns the caveats."""
    if ranks.world_size == 1:
        return []
    layouts = ranks.gather_all({name: record for name, record in records.items() if "layout" in record})

    def restore_own() -> list[str]:
        wrappers = _wrappers(live, _find_all())
        problems = dict.fromkeys(sorted(layouts[ranks.rank].keys() - wrappers.keys()), "have no wrapper to go to")
        for name, wrapper in wrappers.items():
            first = layouts[dist.get_global_rank(wrapper.process_group, 0)]
            if moves_buckets(wrapper) and (problem := _lay_out(wrapper, first.get(name))):
                problems[name] = problem
            if wrapper.gradient_as_bucket_view and name in records:
                _place_gradients(wrapper, set(records[name]["views"]))
        lost = [state for wrapper in wrappers.values() for state in hook_states(wrapper) if _may_be_lost(state, live)]
        return [
            *(
                f"DDP's buckets for {name} {problem}, so the ranks' gradients may be added in another order, and "
                "the last bits may differ"
                for name, problem in problems.items()
            ),
            *(
                f"DDP's communication hook has a {type(state).__name__}, which is not saved. If it changes, give "
                "per_rank_components an object that holds it and has state_dict and load_state_dict"
                for state in lost
            ),
        ]

    return ranks.together(restore_own)


def _lay_out(wrapper: DistributedDataParallel, record: Mapping[str, Any] | None) -> str | None:
    """What kept the wrapper from getting the stored layout, if anything did."""
    if (buckets := Buckets.of(wrapper)) is None:
        return "cannot be set where a gradient is sparse or a parameter was replaced"
    if not record:
        return "are not in the checkpoint"
    if record["cap"] != wrapper.bucket_bytes_cap:
        return "have another bucket_cap_mb"
    if (layout := record["layout"]) is None:
        return "had not settled, one step into a static graph"
    if buckets.next_layout() != layout:
        buckets.settle(layout)
        if (buckets := Buckets.of(wrapper)) is None or buckets.next_layout() != layout:
            return "are not those of the save"
    return None


def _place_gradients(wrapper: DistributedDataParallel, views: set[int]) -> None:
    """DDP divides a gradient that lies in its bucket, and multiplies any other by the reciprocal."""
    if (buckets := Buckets.of(wrapper)) is None:
        return
    for number, place in buckets.places():
        parameter = buckets.parameters[number]
        if parameter.grad is not None and _is_at(buckets, number, place) != (number in views):
            parameter.grad = place.copy_(parameter.grad) if number in views else parameter.grad.clone()


def _is_at(buckets: Buckets, number: int, place: torch.Tensor) -> bool:
    gradient = buckets.parameters[number].grad
    return gradient is not None and not gradient.is_sparse and gradient.data_ptr() == place.data_ptr()


def _wrappers(live: LiveState, others: _References) -> dict[str, DistributedDataParallel]:
    """Those in or around the model and the components, where the layout can matter.

    The mean of two terms is the same in any order, but a communication hook may compress each bucket as a whole.
    """
    objects = {"model": live.model, **stateful_objects(live, hooks=False)}
    modules = [
        (f"{label}.{prefix}".rstrip("."), module)
        for label, item in objects.items()
        if isinstance(item, Module)
        for prefix, module in walk(item)
    ]
    names = {id(module): name for name, module in reversed(modules)}
    found = {name: module for name, module in modules if isinstance(module, DistributedDataParallel)}
    for wrapper in filter(None, (reference() for reference in others)):
        if name := next((names[id(module)] for _, module in walk(wrapper) if id(module) in names), None):
            found.setdefault(name, wrapper)
    return {
        name: wrapper
        for name, wrapper in found.items()
        if has_buckets(wrapper) and wrapper.process_group.size() > (1 if hook_states(wrapper) else 2)
    }


def _find_all() -> _References:
    """Lightning and many scripts give the module without its wrapper, which only the garbage collector can find."""
    kinds = [DistributedDataParallel]
    for kind in kinds:
        kinds += kind.__subclasses__()
    found = [weakref.ref(item) for item in gc.get_referrers(*kinds) if type(item) in kinds and has_buckets(item)]
    if len(found) > 1:
        gc.collect()  # One may be left over from an earlier fit of the same module.
    return found


def _may_be_lost(state: Any, live: LiveState) -> bool:
    if state is None or isinstance(state, dist.ProcessGroup):
        return False
    given = [as_given(item) for item in stateful_objects(live).values()]
    return not any(state is held for item in given for held in (item, *getattr(item, "__dict__", {}).values()))
