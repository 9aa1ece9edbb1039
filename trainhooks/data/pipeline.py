"""Find the parts of a data pipeline: samplers, data sets, transforms, collators and what those hold.

The search is bounded, calls none of the parts' code, and never goes through the samples of a data set.
"""

import random
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler

SAMPLER_LINKS = ("sampler", "batch_sampler")
LINKS = (*SAMPLER_LINKS, "base_dataloader", "dataset", "transform", "collate_fn")
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)

MAX_PARTS = 2000
# What these packages change as they work is their own business, and does not decide the batches.
_BYSTANDERS = frozenset(sys.stdlib_module_names) | {
    *("tqdm", "rich", "wandb", "tokenizers", "sentencepiece", "tiktoken", "omegaconf"),
    *(
        "numpy",
        "pandas",
        "pyarrow",
        "PIL",
        "h5py",
        "fsspec",
        "s3fs",
        "boto3",
        "botocore",
        "requests",
        "huggingface_hub",
    ),
    *("lightning", "pytorch_lightning", "lightning_fabric", "trainhooks"),
}


def parts(root: object, links: tuple[str, ...] = LINKS) -> Iterator[tuple[str, Any]]:
    """Yield `root` and what the `links` lead to, each once, with the prefix of its attributes' paths."""
    queue, seen = [("", root)], {id(root)}
    for prefix, part in queue:
        yield prefix, part
        for link in links:
            child = attributes(part).get(link)
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                queue.append((f"{prefix}{link}.", child))


def all_parts(loader: object) -> list[tuple[str, Any]]:
    """Return the loader's linked parts, and then the others that can be reached from those."""
    found = list(parts(loader))
    seen = {id(part) for _, part in found}
    for prefix, part in found:
        for name, child in members(part):
            if id(child) not in seen and len(found) < MAX_PARTS and _may_be_a_part(child):
                seen.add(id(child))
                found.append((f"{prefix}{name}.", child))
    return found


def members(part: object) -> Iterator[tuple[str, Any]]:
    """Yield what a part holds, with the items of those lists and dicts that hold parts and not samples."""
    for name, value in list(_held(part).items()):
        yield name, value
        if isinstance(value, dict):
            items: Iterator[tuple[Any, Any]] = iter(dict.items(value))
        elif type(value) in (list, tuple):
            items = enumerate(value)
        else:
            continue
        for key, item in islice(items, MAX_PARTS):
            # Pairs such as (transform, probability) are common in a list of augmentations.
            if type(item) is tuple and item and _works_on_data(item[0]):
                yield f"{name}[{key!r}][0]", item[0]
            elif _works_on_data(item):
                yield f"{name}[{key!r}]", item
            elif item is not None:
                break


def attributes(thing: object) -> Mapping[str, Any]:
    # Not getattr: wrappers forward it, and a property may do work.
    found: Mapping[str, Any] = getattr(thing, "__dict__", {})
    if isinstance(thing, type):
        # Python keeps notes of its own there, as when an instance is first copied.
        return {name: value for name, value in found.items() if not name.startswith("__")}
    return found


def distributed_sampler(loader: object) -> DistributedSampler[Any] | None:
    return next((part for _, part in parts(loader, SAMPLER_LINKS) if isinstance(part, DistributedSampler)), None)


def comes_from(thing: object, package: str) -> bool:
    """Tell whether a class of `package` is among the bases of `thing`, without importing the package."""
    return any(f"{base.__module__}.".startswith(f"{package}.") for base in type(thing).__mro__)


def package_of(thing: object) -> str:
    return type(thing).__module__.partition(".")[0]


def is_stateful(thing: object) -> bool:
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


def is_loader_iterator(thing: object) -> bool:
    return isinstance(thing, Iterator) and comes_from(thing, "torch.utils.data.dataloader")


def _held(part: object) -> Mapping[str, Any]:
    if isinstance(part, partial):
        arguments = {f"args[{index}]": value for index, value in enumerate(part.args)}
        return {"func": part.func, **arguments, **part.keywords}
    if isinstance(part, MethodType):
        return {"__self__": part.__self__}
    if isinstance(part, FunctionType):
        cells = zip(part.__code__.co_freevars, part.__closure__ or (), strict=True)
        return {name: _content(cell) for name, cell in cells}
    return attributes(part)


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None  # The enclosing function has not assigned this variable yet.


def _works_on_data(item: object) -> bool:
    if callable(item) or isinstance(item, (Dataset, Sampler, DataLoader, *GENERATORS)):
        return True
    # A data set need not derive from Dataset. A sample that can be indexed usually has keys, or is a tensor.
    kind = type(item)
    is_source = hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
    return is_source and not hasattr(kind, "keys") and not isinstance(item, tuple) and _may_be_a_part(item)


def _may_be_a_part(thing: object) -> bool:
    if isinstance(thing, partial | MethodType | FunctionType):
        return True
    if isinstance(thing, type | ModuleType | torch.Tensor | torch.optim.Optimizer) or not hasattr(thing, "__dict__"):
        return False
    if isinstance(thing, GENERATORS) or is_loader_iterator(thing):
        return False
    if package_of(thing) in _BYSTANDERS and not isinstance(thing, SimpleNamespace):
        return False
    if isinstance(thing, torch.nn.Module):
        # A transform may be a module too, but one that learns is a model, which the run saves by itself.
        return not any(parameter.requires_grad for parameter in thing.parameters())
    if comes_from(thing, "transformers.tokenization_utils_base"):
        return False
    # An object that holds an optimizer is the user's trainer, from which everything else could be reached.
    return not any(isinstance(value, torch.optim.Optimizer) for value in attributes(thing).values())
