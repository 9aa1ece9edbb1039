"""Check that tensors which are meant to be frozen are, and stay so."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.nn import Module

from trainhooks.errors import MismatchError, UsageError
from trainhooks.tensors.fingerprints import fingerprints
from trainhooks.tensors.identity import identity
from trainhooks.tensors.names import unwrapped_buffers, unwrapped_parameters, unwrapped_state_dict
from trainhooks.weights.mismatches import summarise
from trainhooks.weights.patterns import Patterns, as_patterns, matching_names


class FrozenChangedError(MismatchError):
    """Tensors that should have stayed as they were have changed. `names` lists them all."""

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = tuple(names)


def frozen_names(model: Module) -> list[str]:
    """The tensors in the model's state dict that do not train.

    One that is no parameter counts if it belongs to a frozen parameter, as a quantized weight's scales do, or to a
    module whose parameters are all frozen.
    """
    trains: dict[str, bool] = {}
    for name, parameter in unwrapped_parameters(model).items():
        for owner in _owners(name):
            trains[owner] = trains.get(owner, False) or parameter.requires_grad
    return [
        name
        for name, value in unwrapped_state_dict(model).items()
        if isinstance(value, Tensor) and not next((trains[owner] for owner in _owners(name) if owner in trains), True)
    ]


def _owners(name: str) -> list[str]:
    """The name, and then the paths that lead to it, from the longest to the model's own empty one."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]


def assert_skipped_parameters_are_frozen(model: Module, patterns: Patterns) -> None:
    """Raise `UsageError` if a pattern matches nothing, or matches a tensor that trains under any of its names."""
    patterns = as_patterns(patterns, argument="skip_saving_parameters")
    if not patterns:
        return
    skipped = matching_names(patterns, unwrapped_state_dict(model), argument="skip_saving_parameters")
    parameters = unwrapped_parameters(model)
    tensors = {**unwrapped_buffers(model), **parameters}
    chosen = set(skipped)
    trainable = {identity(value) for value in parameters.values() if value.requires_grad}
    offenders = [name for name in skipped if name in tensors and identity(tensors[name]) in trainable]
    if offenders:
        shared = {identity(tensors[name]) for name in offenders}
        aliases = [name for name, value in parameters.items() if name not in chosen and identity(value) in shared]
        raise UsageError(
            f"skip_saving_parameters matches tensors that still train: {summarise(offenders)}"
            + (f" (tied to {summarise(aliases)})" if aliases else "")
            + ". Freeze them with requires_grad_(False), or narrow the patterns."
        )


@contextmanager
def with_check_parameter_frozen(model: Module, patterns: Patterns, disabled: bool = False) -> Iterator[None]:
    """Raise `FrozenChangedError` if the block changes one bit of a matching parameter, buffer or extra state.

    With a sharded model every rank must enter the block, and every rank gets the same verdict.
    """
    patterns = as_patterns(patterns, argument="patterns")
    if disabled or not patterns:
        yield
        return
    state = unwrapped_state_dict(model)
    before = fingerprints(state, matching_names(patterns, state, argument="The frozen"))
    del state  # It may be a gathered copy of the whole model.
    yield
    state = unwrapped_state_dict(model)
    after = fingerprints(state, [name for name in before if name in state])
    if changed := [name for name in before if before[name] != after.get(name)]:
        buffers = unwrapped_buffers(model)
        hint = " Buffers such as BatchNorm's statistics change in train mode even without gradients: call eval() there."
        raise FrozenChangedError(
            f"Tensors that should be frozen have changed: {summarise(changed)}."
            + (hint if all(name in buffers for name in changed) else ""),
            changed,
        )
