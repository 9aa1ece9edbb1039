"""Fold a run's PEFT adapters into the weights of the model under them. PEFT does the arithmetic."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import warnings
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from trainhooks import storage
from trainhooks.errors import FormatError, MismatchError, UsageError
from trainhooks.formats import adapted_model, bounded_json
from trainhooks.tensors.identity import identity
from trainhooks.tools import four_bit
from trainhooks.tools.entries import Entry, Skipped, entries_of
from trainhooks.tools.source import Source
from trainhooks.weights.mismatches import summarise
from trainhooks.wording import argument

log = logging.getLogger(__name__)

_CONFIG_DEPTH = 64


class AdapterMerge:
    """``files`` are those of the run's output. ``config`` is the merged model's, once ``merged`` has run."""

    def __init__(self, files: Mapping[str, bytes], source: str, adapter: str | None) -> None:
        self._option = argument("merge", True)
        if adapted_model.NAME not in files:
            raise UsageError(
                f"{self._option} is for a run of a PEFT model, and no output folder beside {source} describes one. "
                "If the run has lost its output/ or is from an older release, run the job again to have it written."
            )
        self._facts = facts = adapted_model.parse(files[adapted_model.NAME])
        if facts.base_config is None:
            raise UsageError(f"{self._option} needs a transformers model. Call PEFT's merge_and_unload() on this one.")
        if adapter is not None and adapter not in facts.adapters:
            raise UsageError(f"This run has no adapter {adapter!r}. It has {', '.join(map(repr, facts.adapters))}.")
        if not all(map(importlib.util.find_spec, ("peft", "transformers"))):
            raise UsageError(f"{self._option} needs peft. Install it with `pip install 'trainhooks[peft]'`.")
        self._chosen = facts.active_adapters if adapter is None else [adapter]
        if adapter is None and len(facts.adapters) > len(self._chosen):
            log.warning(
                "Of the adapters %s, this merges %s, which the run's last launch started with. %s names another.",
                facts.adapters,
                self._chosen,
                argument("adapter"),
            )
        self._configs = {name: _adapter_config(files, name) for name in facts.adapters}
        self.config = dict(facts.base_config)
        self._quantization = self.config.pop("quantization_config", None)
        if self._quantization is not None and not four_bit.describes(self._quantization):
            raise UsageError(
                f"{self._option} takes a base in floating point, or in the 4 bits of bitsandbytes, and this one was "
                "quantized otherwise. Open the output with PeftModel.from_pretrained, and call merge_and_unload()."
            )

    def own_part(self, source: Source) -> Source:
        """The source with only the adapted model's tensors, named as in a ``PeftModel``."""
        prefix, lead = self._facts.prefix, "" if self._facts.is_wrapped else "base_model.model."
        if others := [name for name in source.entries if not name.startswith(prefix)]:
            log.warning("These are no part of the model that has the adapters, and are left out: %s", summarise(others))
        own = [(name, entry) for name, entry in source.entries.items() if name.startswith(prefix)]
        return replace(source, entries=OrderedDict((lead + name.removeprefix(prefix), entry) for name, entry in own))

    def as_trained_on(self, base: Source) -> Source:
        """The base as the run held it: quantized again if the run quantized it while loading."""
        if self._quantization is None or four_bit.is_packed(base.entries):
            return base
        if not storage.is_local(base.path) or storage.kind(base.path) != "folder":
            raise UsageError(f"For a 4-bit run, {argument('base')} must be the pretrained model's local folder.")
        weights = four_bit.quantized(self._model_class(), base.path, self._quantization, self._facts.loaded_dtype)
        return replace(base, entries=entries_of(weights, {}))

    def merged(self, entries: Mapping[str, Entry], source: str) -> OrderedDict[str, Entry]:
        """The state dict of the plain model that computes what the adapted one did."""
        weights = {name: entry.read() for name, entry in entries.items() if not isinstance(entry, Skipped)}
        with _quietly():
            model = self._empty_model()
            if self._quantization is not None:
                weights = four_bit.dequantized(weights, model, self.config.get("dtype"))
            try:
                model.load_state_dict(_parted(weights, model), assign=True)
            except RuntimeError as error:
                raise MismatchError(
                    f"{source} does not fit the model that its run's output describes. {error}"
                ) from error
            try:
                model.base_model.set_adapter(self._chosen)
                plain = model.merge_and_unload(safe_merge=True, adapter_names=self._chosen)
            except (ValueError, NotImplementedError, TypeError) as error:
                raise UsageError(f"PEFT cannot merge the adapters of {source}: {error}") from error
        self._note_untied(plain)
        return entries_of(plain.state_dict(), {})

    def _model_class(self) -> Any:
        import transformers

        match self.config.get("architectures"):
            case [str(name)] if isinstance(kind := getattr(transformers, name, None), type):
                if issubclass(kind, transformers.PreTrainedModel):
                    return kind
        raise UsageError(
            f"{self._option} builds the model with transformers, which has no {self.config.get('architectures')}. "
            "Open the output with PeftModel.from_pretrained, and call merge_and_unload()."
        )

    def _empty_model(self) -> Any:
        """The run's model, with all of its adapters, and with tensors that take no memory."""
        import peft

        kind = self._model_class()
        with torch.device("meta"):
            # A config may name an attention kernel, which transformers would download and run.
            model = kind(kind.config_class.from_dict(self.config, attn_implementation="eager"))
        for index, (name, fields) in enumerate(self._configs.items()):
            config = peft.PeftConfig.from_peft_type(**fields)
            if config.is_prompt_learning or config.is_adaption_prompt:
                raise UsageError(f"The adapter {name!r} is a learnt prompt, which cannot be merged into weights.")
            if index == 0:
                model = peft.PeftModel(model, config, name)
            else:
                model.add_adapter(name, config)
        return model

    def _note_untied(self, model: Any) -> None:
        """An adapter on one of two tied embeddings parts them, and ``from_pretrained`` must not tie them again."""
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        if len({identity(layer.weight) for layer in layers if hasattr(layer, "weight")}) < 2:
            return
        # In T5 and its kin, this flag also scales the decoder's output.
        if getattr(model.config, "is_encoder_decoder", False):
            if self.config.get("tie_word_embeddings", True):
                log.warning(
                    "The merged embeddings are not tied, though the config says so. Open them with transformers 5."
                )
        else:
            self.config["tie_word_embeddings"] = False


def _parted(weights: Mapping[str, Any], model: torch.nn.Module) -> dict[str, Any]:
    """The weights, sharing memory only where the model ties them and no adapter is about to be added in place.

    A base is searched by content, so it gives one tensor for all names that have equal values.
    """
    slots = model.state_dict(keep_vars=True)
    owners: dict[Hashable, object] = {}
    return {
        name: value.clone()
        if ".base_layer." in name or owners.setdefault(identity(value), slots.get(name)) is not slots.get(name)
        else value
        for name, value in weights.items()
    }


def _adapter_config(files: Mapping[str, bytes], adapter: str) -> dict[str, Any]:
    name = adapted_model.config_name(adapter)
    fields = bounded_json.parse(files[name], name, _CONFIG_DEPTH) if name in files else None
    if not isinstance(fields, dict) or "peft_type" not in fields:
        raise FormatError(f"{name} in the run's output is missing or damaged. Run the job again, which writes it anew.")
    # The first two would have PEFT import a module of the file's choosing. Others of its ways to set the adapter's
    # first values need the base's, and the checkpoint replaces those values anyway.
    left_out = ("megatron_config", "megatron_core", "init_lora_weights", "loftq_config", "eva_config", "corda_config")
    return {key: value for key, value in fields.items() if key not in left_out}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PEFT's advice is for people who train, and its empty adapters must not use up the caller's random numbers."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.no_grad():
        warnings.filterwarnings("ignore", category=UserWarning, module="peft")
        yield
