"""``PeftProcessor``: small checkpoints of a PEFT model, and outputs that are adapters."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from trainhooks import CheckpointProcessor, MismatchError, UsageError
from trainhooks.weights import unix_pattern_to_parameter_names

__all__ = ["PeftProcessor"]

log = logging.getLogger(__name__)

_WEIGHTS = "adapter_model.safetensors"
_PROMPT = "prompt_embeddings"
# These stand in a module's path, and a checkpoint's names are without them.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


class PeftProcessor(CheckpointProcessor):
    """Stores the adapters and all else that trains, and checks the frozen base by fingerprint.

    After each save, ``output/`` and ``output_best/`` are folders that ``PeftModel.from_pretrained`` opens. As in
    PEFT's own ``save_pretrained``, an adapter that is not called ``"default"`` is in a subfolder of its name.
    """

    skip_frozen = True

    def __init__(
        self,
        skip_saving_parameters: str | Sequence[str] = (),
        *,
        tokenizer: Any = None,
        skip_frozen: bool = True,
        output_from: str | None = None,
    ) -> None:
        super().__init__(skip_saving_parameters, tokenizer=tokenizer, skip_frozen=skip_frozen, output_from=output_from)

    def frozen_names(self, model: Module) -> list[str]:
        """All that is frozen, less what the pretrained model cannot give back, such as an adapter at rest."""
        adapted = _Adapted(model)
        kept = adapted.with_aliases(_read_by(adapted.adapters()) | adapted.replaced_heads())
        return [name for name in super().frozen_names(model) if name not in kept]

    def output_kernels(self, model: Module) -> Mapping[str, Callable[..., Mapping[str, Any]]]:
        """One ``adapter_model.safetensors`` for each adapter."""
        adapted = _Adapted(model)
        adapters = adapted.adapters()
        read = adapted.with_aliases(_read_by(adapters))
        if clash := read & unix_pattern_to_parameter_names(self.skip_saving_parameters, adapted.weights):
            raise UsageError(f"skip_saving_parameters matches {min(clash)}, which is part of an adapter. Narrow it.")
        # A checkpoint holds one of these only if it trains, or if it was frozen and has changed after all.
        outside = {name for name, value in adapted.tensors.items() if value.requires_grad} - read
        outside.update(self.frozen_names(model) if self.skip_frozen else ())
        return {adapter.file: partial(_adapter_weights, adapter, outside) for adapter in adapters}


@dataclass(frozen=True)
class _Adapter:
    """How to make one adapter's file from a checkpoint, without the live model, which trains on meanwhile."""

    file: str
    # Each name in the file, with the checkpoint's name for that tensor.
    sources: Mapping[str, str]
    # Buffers that no state dict holds.
    constants: Mapping[str, torch.Tensor]
    # For P-tuning and projected prefixes, the file holds what a small network computes. Its tensors are named here.
    encoder: Any
    encoder_sources: Mapping[str, str]


def _read_by(adapters: Sequence[_Adapter]) -> set[str]:
    return {name for adapter in adapters for name in (*adapter.sources.values(), *adapter.encoder_sources.values())}


def _adapter_weights(adapter: _Adapter, outside: set[str], state_dict: Mapping[str, Any]) -> dict[str, Any]:
    if lacking := _read_by([adapter]) - set(state_dict):
        raise MismatchError(
            f"{adapter.file} needs {min(lacking)}, which the checkpoint does not hold. It was saved with other "
            "adapters or by another processor. Use a new folder, with resume_from."
        )
    if changed := outside.intersection(state_dict):
        outside.clear()
        _warn_of_changes(changed)
    weights = {**{key: state_dict[name] for key, name in adapter.sources.items()}, **adapter.constants}
    if adapter.encoder is not None:
        adapter.encoder.load_state_dict({key: state_dict[name] for key, name in adapter.encoder_sources.items()})
        with torch.no_grad():
            weights[_PROMPT] = adapter.encoder(torch.arange(len(weights[_PROMPT])).unsqueeze(0))[0]
    return weights


def _warn_of_changes(names: set[str]) -> None:
    advice = "Name their modules in modules_to_save, or use `trainhooks export --merge`."
    if any(name.endswith(".absmax") for name in names):
        advice = (
            "On some CPUs, bitsandbytes rewrites a 4-bit base when it is evaluated. Start again, with "
            "support_avx512bf16_for_cpu = False on each of its layers."
        )
    log.warning(
        "Tensors outside the adapters change in training, such as %s. Checkpoints hold them, but the adapters in the "
        "output folders do not. %s",
        min(names),
        advice,
    )


class _Adapted:
    """A model, and the part of it that has the adapters. Names are those that a checkpoint of the whole model has."""

    def __init__(self, model: Module) -> None:
        found = ((path, part) for path, part in model.named_modules() if _has_adapters(part))
        path, part = next(found, ("", None))
        if part is None:
            raise UsageError(
                f"PeftProcessor needs a model from peft.get_peft_model, and this {type(model).__name__} has no "
                "adapters. For any other model, use CheckpointProcessor(skip_frozen=True)."
            )
        self._part: Any = part
        self._prefix = _plain(f"{path}.") if path else ""
        self._base = self._part.get_base_model() if hasattr(part, "get_base_model") else self._part
        self.weights = {_plain(name): value for name, value in model.state_dict().items()}
        listed = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
        self.tensors = {_plain(name): value for name, value in listed}

    def with_aliases(self, names: set[str]) -> set[str]:
        held = {id(self.tensors[name]) for name in names if name in self.tensors}
        return names | {name for name, value in self.tensors.items() if id(value) in held}

    def adapters(self) -> list[_Adapter]:
        """The default one comes first."""
        resized = _may_be_resized(self._base)
        return [self._adapter(name, resized) for name in sorted(self._part.peft_config, key="default".__ne__)]

    def replaced_heads(self) -> set[str]:
        """The originals of a task's heads in ``modules_to_save``. They start at random, and no base holds them."""
        from peft.utils import ModulesToSaveWrapper

        pretrained = set()
        if hasattr(self._base, "get_output_embeddings"):
            pretrained = {self._base.get_output_embeddings(), *self._base.base_model.modules()}
        return {
            self._prefix + _plain(f"{path}.original_module.{name}")
            for path, part in self._part.named_modules()
            if isinstance(part, ModulesToSaveWrapper) and part not in pretrained
            for name, _ in (*part.original_module.named_parameters(), *part.original_module.named_buffers())
        }

    def _adapter(self, name: str, with_embeddings: bool) -> _Adapter:
        """PEFT picks and renames empty stand-ins for the tensors, which shows what it would do with real ones."""
        stand_ins = {
            key: torch.empty(value.shape, dtype=value.dtype, device="meta")
            for key, value in self.weights.items()
            if key.startswith(self._prefix) and isinstance(value, torch.Tensor)
        }
        names = {id(value): key for key, value in (*self.tensors.items(), *stand_ins.items())}
        # A model that had its adapters put into it lacks the two levels that a PeftModel adds to each name.
        lead = "base_model.model." if self._base is self._part else ""
        sources, constants = {}, {}
        for key, value in self._picked(name, stand_ins, with_embeddings).items():
            if id(value) not in names:
                raise UsageError(
                    f"PEFT computes {key} of the adapter {name!r} only when it saves, which PeftProcessor cannot do "
                    "from a checkpoint. Use CheckpointProcessor(skip_frozen=True), and call save_pretrained at the end."
                )
            if names[id(value)] in self.weights:
                sources[lead + key] = names[id(value)]
            else:
                constants[lead + key] = value.detach().to("cpu", copy=True)
        encoder = self._prompt_network(name) if _PROMPT in sources else None
        inner = {key: f"{self._prefix}prompt_encoder.{name}.{key}" for key in (encoder.state_dict() if encoder else ())}
        return _Adapter(_WEIGHTS if name == "default" else f"{name}/{_WEIGHTS}", sources, constants, encoder, inner)

    def _picked(self, name: str, stand_ins: Mapping[str, torch.Tensor], with_embeddings: bool) -> Mapping[str, Any]:
        from peft import get_peft_model_state_dict

        own = {key.removeprefix(self._prefix): value for key, value in stand_ins.items()}
        config = self._part.peft_config[name]
        # In inference mode, PEFT takes a prompt's table as it is, and does not run the live encoder.
        before, config.inference_mode = config.inference_mode, True
        try:
            return dict(get_peft_model_state_dict(self._part, own, name, save_embedding_layers=with_embeddings))
        finally:
            config.inference_mode = before

    def _prompt_network(self, name: str) -> Any:
        """A copy of the prompt's encoder, if it is more than a table."""
        encoder = self._part.prompt_encoder[name]
        is_table = all(part is encoder.embedding for part in encoder.children())
        return None if is_table else copy.deepcopy(encoder).cpu().eval()


def _has_adapters(module: Module) -> bool:
    try:
        from peft import PeftModel
    except ImportError as error:
        raise UsageError("PeftProcessor needs peft. Install it with `pip install 'trainhooks[peft]'`.") from error
    return isinstance(module, PeftModel) or bool(vars(module).get("peft_config"))


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _may_be_resized(base: Any) -> bool:
    """Whether the vocabulary may differ from the pretrained one. Then an adapter has to bring the embeddings along.

    PEFT asks the Hub for this. We look only at the disk, because all ranks must find the same, also when offline.
    """
    if not getattr(base, "name_or_path", None) or not hasattr(base.config, "get_text_config"):
        return False
    if (size := getattr(base.config.get_text_config(), "vocab_size", None)) is None:
        return False
    try:
        pretrained = type(base.config).from_pretrained(base.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return True
    return bool(pretrained.get_text_config().vocab_size != size)
