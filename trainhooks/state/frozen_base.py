"""The tensors that checkpoints leave out, as they were when the run started."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from trainhooks.errors import MismatchError
from trainhooks.ranks import Ranks
from trainhooks.tensors.fingerprints import fingerprint, fingerprints, local_fingerprint
from trainhooks.tensors.identity import Ties, identity, is_dense, is_dtensor, local_part
from trainhooks.tensors.names import unwrapped_buffers, unwrapped_parameters, unwrapped_state_dict
from trainhooks.weights.mismatches import summarise
from trainhooks.weights.patterns import matching_names

_SPARE_BYTES = 64 << 20

# Gets a tensor's name, the tensor and the fingerprint that it should have. True is a promise to check that before
# the commit, on the values of this moment.
CheckLater = Callable[[str, Any, str], bool]


class FrozenBase:
    """Fingerprints of the skipped tensors. Making one is a collective."""

    def __init__(self, model: Module, patterns: Sequence[str]) -> None:
        weights = unwrapped_state_dict(model)
        matched = matching_names(patterns, weights, argument="skip_saving_parameters")
        # A tied alias would store the tensor after all.
        tensors = {identity(weights[name]) for name in matched if isinstance(weights[name], torch.Tensor)}
        names = {*matched, *(name for name, value in weights.items() if identity(value) in tensors)}
        self.fingerprints = fingerprints(weights, [name for name in weights if name in names])
        self._local = {
            name: local_fingerprint(weights[name]) if is_dtensor(weights[name]) else whole
            for name, whole in self.fingerprints.items()
        }
        self._model = model
        self._originals: dict[str, torch.Tensor] | None = None
        self._loaded: set[str] = set()

    def never_loaded(self) -> set[str]:
        """The names that no checkpoint has given new values."""
        return self.fingerprints.keys() - self._loaded

    def unchanged(self, weights: Mapping[str, Any], ranks: Ranks, later: CheckLater | None = None) -> dict[str, str]:
        """The fingerprints of the tensors that every rank still holds as they were. Only those may be left out."""
        now: dict[str, str] = {}
        ties = Ties()
        for name, before in self._local.items():
            local = local_part(value := weights.get(name))
            if is_dense(local) and (first := ties.earlier(name, local)) is not None:
                now[name] = now[first]
            else:
                now[name] = before if later and later(name, value, before) else local_fingerprint(value)
        changed = [name for name, before in self._local.items() if now[name] != before]
        anywhere = {name for names in ranks.gather_all(changed) for name in names}
        return {name: value for name, value in self.fingerprints.items() if name not in anywhere}

    def keep_originals(self, optimizers: Iterable[Any], stack: contextlib.ExitStack) -> None:
        """From now on, copy tensors before they change, so that an older checkpoint can still be made whole."""
        self._originals = {}
        weights, buffers = unwrapped_state_dict(self._model), unwrapped_buffers(self._model)
        sizes = {name: weights[name].nbytes for name in self.fingerprints if isinstance(weights[name], torch.Tensor)}
        # A change in place gives no notice. Buffers are the usual case, and small tensors cost little.
        spare, chosen = _SPARE_BYTES, []
        for name in sorted(sizes, key=lambda name: (name not in buffers, sizes[name])):
            if sizes[name] <= spare:
                spare -= sizes[name]
                chosen.append(name)
        self._keep(chosen)
        frozen = {name: value for name, value in unwrapped_parameters(self._model).items() if name in sizes}

        def before_step(*_: object) -> None:
            if thawed := [name for name, value in frozen.items() if value.requires_grad]:
                self._keep(thawed)
                for name in thawed:
                    del frozen[name]

        for optimizer in optimizers:
            stack.callback(optimizer.register_step_pre_hook(before_step).remove)

    def before_changing(self, names: Collection[str]) -> None:
        """Call before a load gives these tensors new values."""
        self._loaded.update(names)
        self._keep(names)

    def _keep(self, names: Iterable[str]) -> None:
        if self._originals is None:
            return
        wanted = [name for name in names if name in self.fingerprints and name not in self._originals]
        weights = unwrapped_state_dict(self._model) if wanted else {}
        for name in wanted:
            if isinstance(value := weights[name], torch.Tensor):
                self._originals[name] = value.clone() if is_dtensor(value) else value.to("cpu", copy=True)

    def originals(self) -> Mapping[str, torch.Tensor]:
        return self._originals or {}


def check_base(weights: Mapping[str, Any], skipped: Mapping[str, str], source: str) -> None:
    """Refuse a model whose tensors are not those that the checkpoint left out. A collective for sharded models."""
    present = [name for name in skipped if name in weights]
    found = fingerprints(weights, present)
    if different := [name for name in skipped if found.get(name) != skipped[name]]:
        raise MismatchError(
            f"{source} leaves out frozen tensors, and this model's are not the same: {summarise(different)}. "
            "Start from the same base model: build it so, or set it in a model_weight_initializer that runs at every "
            "launch. For a finished run's whole weights, load its output folder with load_all_state=False."
        )


def base_values(model: Module, skipped: Mapping[str, str], base: FrozenBase | None, source: str) -> dict[str, Any]:
    """The values that a checkpoint left out, from the live model or from the copies made before they changed."""
    weights = {**unwrapped_state_dict(model), **(base.originals() if base else {})}
    if lost := [name for name in skipped if name not in weights or fingerprint(weights[name]) != skipped[name]]:
        raise MismatchError(
            f"{source} leaves out frozen tensors that have been changed in place since: {summarise(lost)}. "
            "Run the same command again, or use `trainhooks export` with the base model, to make it whole."
        )
    return {name: weights[name] for name in skipped}
