"""Find the model's weights among whatever else a checkpoint holds."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from trainhooks.compat.placeholders import Placeholder
from trainhooks.compat.torch_modules import metadata_of, set_metadata
from trainhooks.errors import FormatError
from trainhooks.wording import argument

MAX_DEPTH = 64

_WEIGHTS = re.compile(r"(model|module|net|network)(_?(state|state_?dict|weights))?|state_?dict|weights|params", re.I)
_AVERAGED = re.compile(r"(^|_)(ema|swa)(_|$)", re.I)
_TRAINING = re.compile(
    r"(^|_)(opt|optim|optimi[sz]ers?|schedulers?|scaler|rng|random|callbacks|loops|meta|loss|criterion)(_|$)", re.I
)


class AmbiguousWeightsError(FormatError):
    """A file holds several sets of weights. A caller with its own way to choose puts that after `problem`."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem} {remedy}".rstrip())
        self.problem = problem


def find_weights(content: Any, name: str) -> OrderedDict[str, Any]:
    """Return the one state dict in `content`, flat. Where several could be meant, list them and do not guess."""
    path: list[str] = []
    named = False
    search = _Search(name)
    while True:
        if isinstance(content, torch.nn.Module):
            content = content.state_dict()
        if not search.holds_weights(content) or not isinstance(content, Mapping) or len(path) > MAX_DEPTH:
            raise _no_weights(content, name)
        if "param_groups" in content and "state" in content:
            raise _no_weights(content, name)
        groups = [key for key, value in content.items() if search.is_group(key, value)]
        usual = [key for key in groups if _WEIGHTS.fullmatch(str(key))]
        # A loss or a step count may be a tensor too, but it has no dimensions.
        bare = any(isinstance(value, torch.Tensor) and value.dim() for value in content.values())
        if usual:
            candidates = [key for key in groups if key in usual or _AVERAGED.search(str(key))]
        elif named:
            return search.flatten(content)
        else:
            candidates = [key for key in groups if not _is_training_state(key, content[key])]
            if not candidates and (bare or not groups):
                return search.flatten(content, leave_out=groups)
            if not candidates:
                raise _no_weights(content, name)
        if len(candidates) > 1 or (bare and not usual):
            raise _ambiguous(name, path, candidates, bare and not usual)
        named = bool(usual)
        path.append(candidates[0])
        content = content[candidates[0]]


class _Search:
    """Remembers each mapping, because a pickle may hold one many times over, or inside itself."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._holds: dict[int, tuple[object, bool]] = {}
        self._flattened: set[int] = set()

    def holds_weights(self, value: object, depth: int = 0) -> bool:
        if not isinstance(value, Mapping):
            return isinstance(value, torch.Tensor | torch.nn.Module)
        if depth > MAX_DEPTH:
            raise FormatError(f"{self._name} is nested more than {MAX_DEPTH} deep, which is the limit. Check the file.")
        if id(value) not in self._holds:
            self._holds[id(value)] = value, False
            self._holds[id(value)] = value, any(self.holds_weights(item, depth + 1) for item in value.values())
        return self._holds[id(value)][1]

    def is_group(self, key: object, value: object) -> bool:
        is_extra_state = str(key).rpartition(".")[2] == "_extra_state"
        return not is_extra_state and not isinstance(value, torch.Tensor) and self.holds_weights(value)

    def flatten(self, content: Any, leave_out: list[Any] | None = None) -> OrderedDict[str, Any]:
        if isinstance(content, torch.nn.Module):
            content = content.state_dict()
        elif id(content) in self._flattened:
            raise FormatError(f"{self._name} holds the same group of weights twice, so it has no flat form.")
        else:
            self._flattened.add(id(content))
        flat: OrderedDict[str, Any] = OrderedDict()
        for key, value in content.items():
            if key in (leave_out or ()):
                continue
            entries = {str(key): value}
            if self.is_group(key, value):
                entries = {f"{key}.{inner}": item for inner, item in self.flatten(value).items()}
            if clash := next((entry for entry in entries if entry in flat), None):
                raise FormatError(f"{self._name} has two values for {clash!r}, so it has no flat form.")
            flat.update(entries)
        return set_metadata(flat, metadata_of(content))


def _is_training_state(key: object, value: object) -> bool:
    return bool(_TRAINING.search(str(key))) or (isinstance(value, Mapping) and "param_groups" in value)


def _no_weights(content: object, name: str) -> FormatError:
    values = content.values() if isinstance(content, Mapping) else [content]
    found = f"the keys {list(content)[:12]}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
    pickled = next((value for value in values if isinstance(value, Placeholder)), None)
    remedy = "Check that it is the model's file."
    if pickled is not None:
        trusted = argument("trusted", True)
        remedy = f"If they are inside the pickled {pickled.origin} and you trust the file, pass {trusted}."
    return FormatError(f"{name} holds no model weights, only {found}. {remedy}")


def _ambiguous(name: str, path: list[str], candidates: list[Any], bare: bool) -> FormatError:
    listed = [str([*path, key]) for key in candidates[:12]] + ([f"{path} (the tensors beside them)"] if bare else [])
    return AmbiguousWeightsError(
        f"{name} holds several sets of weights, under the keys {', '.join(listed)}.",
        "Choose one with "
        f"trainhooks.weights.load_checkpoint_and_apply_kernels(path, ckpt_state_dict_keys={[*path, candidates[0]]}).",
    )
