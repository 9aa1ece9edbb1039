"""Load a state dict into a model: check everything first, then change all of it or nothing."""

import contextlib
import logging
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from trainhooks.compat import fsdp1
from trainhooks.errors import MismatchError, UsageError
from trainhooks.formats.declared import remedy
from trainhooks.formats.plain import Unbuilt, leaves
from trainhooks.tensors.fingerprints import local_fingerprint
from trainhooks.tensors.identity import identity, is_dense, is_dtensor, like, local_part
from trainhooks.tensors.names import (
    metadata_of,
    resolve_stored_metadata,
    resolve_stored_names,
    unwrap,
    unwrapped_state_dict,
    walk,
)
from trainhooks.weights import receivers
from trainhooks.weights.kernels import Kernel, apply_kernels
from trainhooks.weights.mismatches import Shapes, describe_shapes, key_problems, not_ignored, refusal, summarise
from trainhooks.weights.patterns import Patterns, as_patterns, count_keys, require_state_dict

__all__ = ["LoadPlan", "like", "load_state_dict_into_model", "plan_load"]

logger = logging.getLogger(__name__)

ModelT = TypeVar("ModelT", bound=Module)

_CASTABLE = frozenset(
    {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2}
    | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
)


@dataclass(frozen=True)
class _Rules:
    strict: bool
    ignore_missing: tuple[str, ...]
    ignore_unexpected: tuple[str, ...]
    skip_mismatched: bool
    absent: frozenset[str]


class LoadPlan:
    """A checked load that has not happened yet. All names are unwrapped.

    `loaded`, `missing` and `unexpected` list names, ignored ones included. `mismatched` maps each skipped name to its
    stored shape and the model's. A module with load hooks of its own may rename or resize what it is given, so the
    keys under it are judged, and these lists corrected, by `apply`.
    """

    def __init__(self, model: Module, state_dict: Mapping[str, Any], rules: _Rules) -> None:
        self._model, self._rules = model, rules
        self._places = places = receivers.survey(model)
        renamed = resolve_stored_names(state_dict, places.owners)
        self._values = {renamed[name]: value for name, value in state_dict.items()}
        self._stored_names = {plain: name for name, plain in renamed.items()}
        self._metadata = resolve_stored_metadata(metadata_of(state_dict) or {}, renamed)
        self._ties = {name: identity(tensor) for name, tensor in places.tensors.items()}
        self._sources: dict[Hashable, str] = {}  # for each tensor of the model, the name of the value that fills it
        self._unregistered: list[str] = []  # taken by modules that keep no parameters or buffers, as quantized ones do
        self.mismatched: dict[str, Shapes] = {}
        unknown = [name for name in self._values if name not in places.owners and places.hooked_prefix(name) is None]
        self._derived = receivers.derived_keys(model, self._values, unknown)
        problems = [problem for name in places.tensors if name in self._values and (problem := self._pair(name))]
        problems += [
            f"{name!r} holds a {leaf.origin}, and that class is not declared. {remedy(leaf.origin)}."
            for name, value in self._values.items()
            if name in places.owners and not isinstance(value, torch.Tensor)
            for leaf in [leaf for _, leaf in leaves(value) if isinstance(leaf, Unbuilt)][:1]
        ]
        if len(problems) > 8:
            problems[8:] = [f"{len(problems) - 8} more keys cannot be loaded."]
        self._conclude(
            [name for name in places.owners if name not in self._values],
            [name for name in self._values if name not in places.owners and name not in self._derived],
            problems,
            settled=lambda name: places.hooked_prefix(name) is None,
        )

    @property
    def by_own_code(self) -> list[str]:
        """The loaded names whose values went through the model's own code, and were not just copied in."""
        places, derived = self._places, set(self._derived)
        copied = {name for name in places.tensors if places.hooked_prefix(name) is None} | derived
        return [name for name in self.loaded if name not in copied]

    def _pair(self, name: str) -> str | None:
        """Take the value for one of the model's tensors, or say why it cannot be taken."""
        value, receiver = self._values[name], self._places.tensors[name]
        hooked = self._places.hooked_prefix(name) is not None
        if obstacle := receivers.obstacle(value, receiver):
            return None if hooked else f"{name!r} {obstacle}."
        if not is_lazy(receiver) and value.shape != receiver.shape and (value.shape, receiver.shape) != ((1,), ()):
            if self._rules.skip_mismatched or not hooked:
                self.mismatched[name] = (tuple(value.shape), tuple(receiver.shape))
            return None
        first = self._sources.setdefault(self._ties[name], name)
        if first != name and not _same(self._values[first], value, receiver):
            return (
                f"{first!r} and {name!r} are one tied tensor in the model, but differ in the weights. "
                "Untie them, or drop one with CkptExcludeKernel."
            )
        return None

    def _conclude(
        self, lacking: Iterable[str], unexpected: list[str], problems: list[str], settled: Callable[[str], bool]
    ) -> None:
        """Fill in the lists and raise if they break the rules. Only names that are `settled` can do so."""
        rules, owners = self._rules, self._places.owners
        skipped = {self._ties[name] for name in self.mismatched}
        unfilled = [name for name in lacking if self._ties.get(name) not in self._sources]
        self.unexpected = unexpected
        self.missing = [
            name
            for name in unfilled
            if name not in rules.absent
            and self._ties.get(name) not in skipped
            and not (name in owners and receivers.is_optional(name, owners[name], self._metadata))
        ]
        untouched = {*unfilled, *self.mismatched}
        self.loaded = [name for name in (*owners, *self._unregistered, *self._derived) if name not in untouched]

        missing = not_ignored(filter(settled, self.missing), rules.ignore_missing)
        # An ignore pattern may spell a key as the file does, or without its wrappers.
        stored = {self._stored_names.get(name, name): name for name in not_ignored(unexpected, rules.ignore_unexpected)}
        surplus = [stored[name] for name in not_ignored(stored, rules.ignore_unexpected) if settled(stored[name])]
        problems = [*problems, *key_problems(missing, surplus, strict=rules.strict)]
        if self.mismatched and not rules.skip_mismatched:
            problems.append(
                f"Shapes differ: {describe_shapes(self.mismatched, 8)}. "
                "To leave those as they are, use skip_mismatched_shapes=True."
            )
        if not self.loaded and (self.missing or self.mismatched) and all(map(settled, self._values)):
            problems.insert(0, f"Nothing would be loaded: {self._overlap()}.")
        if problems:
            raise refusal(problems, [name for name in unfilled if name not in rules.absent], unexpected)

    def _overlap(self) -> str:
        if self.mismatched:
            return describe_shapes(self.mismatched, 3)
        stored = summarise(self._values, 4) or "no keys"
        return f"the weights have {stored}, and the model has {summarise(self._places.owners, 4)}"

    def apply(self) -> None:
        """Copy the values in. If this raises `MismatchError`, the model is as it was."""
        places = self._places
        receivers.reshard(self._model)
        copies = {name: places.owners[name] for name in self._sources.values() if places.hooked_prefix(name) is None}
        extras = {
            name: owner
            for name, owner in places.owners.items()
            if name not in places.tensors and name in self._values and places.hooked_prefix(name) is None
        }
        # Whatever can still fail goes first, so that only those modules need a backup.
        risky = {id(owner): owner for owner in extras.values()}
        risky |= {id(owner): owner for name, owner in copies.items() if not self._is_sure(name)}
        under_hooks = [module for root in places.hooked.values() for _, module in walk(root)]
        backup = receivers.Backup([*risky.values(), *under_hooks])
        name = ""
        undo = contextlib.ExitStack()
        try:
            self._load_derived(undo)
            for name in [name for name, owner in copies.items() if id(owner) in risky]:
                self._copy(name)
            for name, owner in extras.items():
                owner.set_extra_state(receivers.private_copy(self._values[name]))
            name = ""
            if places.hooked:
                self._load_hooked()
        except BaseException as error:
            backup.restore()
            undo.close()
            if isinstance(error, MismatchError) or not isinstance(error, Exception):
                raise
            culprit = f"Loading {name!r}" if name else "A module's own loading code"
            raise refusal([f"{culprit} raised {type(error).__name__}: {error}"]) from error
        del backup
        for name, owner in copies.items():
            if id(owner) not in risky:
                self._copy(name)

    def _load_derived(self, undo: contextlib.ExitStack) -> None:
        stuck = receivers.fill_derived(self._model, {name: self._values[name] for name in self._derived}, undo)
        if refused := not_ignored(stuck, self._rules.ignore_unexpected):
            raise refusal(
                [
                    f"The model has other values for {summarise(refused)}, which its layers save but cannot load. "
                    "Build those layers from the same weights, and quantize them with the same settings."
                ]
            )
        self.unexpected += stuck
        self.loaded = [name for name in self.loaded if name not in stuck]

    def _copy(self, name: str) -> None:
        with torch.no_grad():
            receivers.copy_into(self._places.current(name), self._values[name])

    def _is_sure(self, name: str) -> bool:
        """Whether this copy is of the ordinary kind that cannot fail."""
        value, receiver = local_part(self._values[name]), local_part(self._places.tensors[name])
        castable = value.dtype == receiver.dtype or {value.dtype, receiver.dtype} <= _CASTABLE
        writable = is_dense(receiver) and not receiver.is_inference() and not receivers.is_expanded(receiver)
        return castable and is_dense(value) and writable

    def _load_hooked(self) -> None:
        places = self._places
        values: dict[str, dict[str, Any]] = {prefix: {} for prefix in places.hooked}
        metadata: dict[str, dict[str, Any]] = {prefix: {} for prefix in places.hooked}
        aliases = {name: self._sources[tie] for name, tie in self._ties.items() if tie in self._sources}
        for name, source in (aliases | {name: name for name in self._values}).items():
            if (prefix := places.hooked_prefix(name)) is not None and name not in self.mismatched:
                value = like(self._values[source], places.current(name) if name in places.tensors else None)
                values[prefix][name[len(prefix) :]] = value
        for path, entry in self._metadata.items():
            if (prefix := places.hooked_prefix(f"{path}.")) is not None:
                metadata[prefix][path[len(prefix) :]] = entry
        lacking = [name for name in places.owners if name not in self._values and places.hooked_prefix(name) is None]
        unexpected = [name for name in self.unexpected if places.hooked_prefix(name) is None]
        partial = {places.hooked_prefix(name) for name in self._rules.absent}
        for prefix, module in places.hooked.items():
            given = {name: receivers.private_copy(value) for name, value in values[prefix].items()}
            if prefix in partial:  # A hook may insist on every key, so it gets its own values for the absent ones.
                for name, value in unwrapped_state_dict(module).items():
                    if prefix + name in self._rules.absent and name not in given:
                        given[name] = value
                        lacking.append(prefix + name)
            is_root = module is unwrap(self._model)
            outcome = receivers.load_through_hooks(module, given, metadata[prefix], is_root=is_root)
            if outcome is None:
                outcome = [name for name in places.owners if name not in self._values], self.unexpected
            lacking += [prefix + name for name in outcome[0]]
            unexpected += [prefix + name for name in outcome[1]]
        # A flat parameter of FSDP1 is in no state dict, and the tensors within it are not registered.
        flat = [name for name, tensor in places.tensors.items() if fsdp1.is_flat(tensor)]
        registered = {places.hooked_prefix(name) for name in places.owners} - set(map(places.hooked_prefix, flat))
        known = {*unexpected, *places.owners}
        bare = places.hooked.keys() - registered
        self._unregistered = [name for name in self._values if places.hooked_prefix(name) in bare and name not in known]
        if len(unexpected) == len(self._values):  # A hook that forgives missing keys has not loaded them.
            lacking = list(places.owners)
        self._conclude(lacking, unexpected, [], settled=lambda name: True)
        self.loaded = [name for name in self.loaded if name not in flat]


def _same(first: torch.Tensor, second: torch.Tensor, receiver: torch.Tensor) -> bool:
    if identity(first) == identity(second):
        return True
    if is_dtensor(first) != is_dtensor(second):
        first, second = like(first, receiver), like(second, receiver)
    if first.dtype != second.dtype:
        first, second = first.to(receiver.dtype), second.to(receiver.dtype)
    return local_fingerprint(first) == local_fingerprint(second)


def plan_load(
    model: Module,
    state_dict: Mapping[str, Any],
    *,
    strict: bool = True,
    ignore_missing_keys: Patterns = (),
    ignore_unexpected_keys: Patterns = (),
    skip_mismatched_shapes: bool = False,
    absent: Collection[str] = (),
) -> LoadPlan:
    """Check a load without touching the model, and raise `MismatchError` if it does not fit.

    `absent` holds exact unwrapped names that may be missing, and are then not reported.
    """
    require_state_dict(state_dict)
    if not isinstance(model, Module):
        raise UsageError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    rules = _Rules(
        strict,
        as_patterns(ignore_missing_keys, argument="ignore_missing_keys"),
        as_patterns(ignore_unexpected_keys, argument="ignore_unexpected_keys"),
        skip_mismatched_shapes,
        frozenset(absent),
    )
    return LoadPlan(model, state_dict, rules)


def load_state_dict_into_model(
    state_dict: Mapping[str, Any],
    model: ModelT,
    strict: bool = True,
    ignore_missing_keys: Patterns = None,
    ignore_unexpected_keys: Patterns = None,
    checkpoint_kernels: Iterable[Kernel] | None = None,
    *,
    skip_mismatched_shapes: bool = False,
) -> ModelT:
    """Apply the kernels, load the result into the model and return the model. A failed load changes nothing.

    Unexpected keys that no pattern ignores are an error; missing ones only when `strict`. So are shapes that differ,
    unless `skip_mismatched_shapes`, and a load of nothing at all. Wrappers on either side make no difference.
    """
    ignore_missing_keys = as_patterns(ignore_missing_keys, argument="ignore_missing_keys")
    plan = plan_load(
        model,
        apply_kernels(checkpoint_kernels, state_dict),
        strict=strict,
        ignore_missing_keys=ignore_missing_keys,
        ignore_unexpected_keys=ignore_unexpected_keys,
        skip_mismatched_shapes=skip_mismatched_shapes,
    )
    plan.apply()
    logger.info("Loaded %s into %s.", count_keys(len(plan.loaded)), type(unwrap(model)).__name__)
    if plan.mismatched:
        logger.warning("Skipped for their shapes: %s.", describe_shapes(plan.mismatched))
    if plan.missing:
        level = logging.WARNING if not_ignored(plan.missing, ignore_missing_keys) else logging.INFO
        logger.log(level, "Missing from the weights, and left as they were: %s.", summarise(plan.missing))
    if plan.unexpected:
        logger.info("Unexpected in the weights, and ignored: %s.", summarise(plan.unexpected))
    return model
