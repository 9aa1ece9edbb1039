"""An optimizer's parameter groups: those that the job has added are stored, and added again on a resume."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trainhooks.formats import plain


def names_by_group(optimizer: Any, parameters: Mapping[str, torch.Tensor]) -> list[list[str]]:
    names = iter(parameters)
    return [list(itertools.islice(names, len(group["params"]))) for group in getattr(optimizer, "param_groups", ())]


def added(optimizer: Any, names: Sequence[Sequence[str]], first: int, label: str) -> list[dict[str, Any]]:
    """The records of the groups from number ``first`` on."""
    return [
        {
            "index": index,
            "parameters": {
                name: value.requires_grad for name, value in zip(names[index], group["params"], strict=True)
            },
            "settings": plain.encode({key: group[key] for key in group if key != "params"}, label),
        }
        for index, group in enumerate(optimizer.param_groups)
        if index >= first
    ]


def add_again(
    optimizer: Any,
    records: Sequence[Mapping[str, Any]],
    parameters: Mapping[str, torch.Tensor],
    undo: contextlib.ExitStack,
    launch: contextlib.ExitStack,
) -> None:
    """Add the groups that the optimizer lacks. Within ``launch``, the job may add each once more, to no effect."""
    rebuilt: list[set[int]] = []
    held = {id(value) for group in optimizer.param_groups for value in group["params"]}
    for record in records:
        found = [parameters[name] for name in record["parameters"] if name in parameters]
        is_free = len(found) == len(record["parameters"]) and held.isdisjoint(map(id, found))
        if record["index"] != len(optimizer.param_groups) or not is_free:
            continue
        for value, trains in zip(found, record["parameters"].values(), strict=True):
            undo.callback(value.requires_grad_, value.requires_grad)
            value.requires_grad_(trains)
        settings = plain.decode(plain.map_tensors(record["settings"], torch.clone))
        optimizer.add_param_group({**settings, "params": found})
        undo.callback(lambda: optimizer.param_groups.pop())
        rebuilt.append(set(map(id, found)))
    if rebuilt:
        undo.callback(rebuilt.clear)
        _ignore_repeats(optimizer, rebuilt, launch)


def _ignore_repeats(optimizer: Any, rebuilt: list[set[int]], launch: contextlib.ExitStack) -> None:
    """The top of a resumed epoch runs again, and torch refuses a parameter that it has already."""
    add = optimizer.add_param_group

    def add_param_group(param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        if not isinstance(given, set):
            given = param_group["params"] = [given] if isinstance(given, torch.Tensor) else list(given)
        ids = {id(item[1] if isinstance(item, tuple) else item) for item in given}
        if ids in rebuilt:
            rebuilt.remove(ids)
        # Code that adds only the parameters which the optimizer lacks now finds none.
        elif ids or not rebuilt:
            add(param_group)

    if "add_param_group" in vars(optimizer):
        launch.callback(setattr, optimizer, "add_param_group", add)
    else:
        launch.callback(delattr, optimizer, "add_param_group")
    optimizer.add_param_group = add_param_group
