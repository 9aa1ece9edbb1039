"""The config and tokenizer files that go with exported weights into a Hugging Face folder."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from trainhooks import storage
from trainhooks.folder.outputs import RESULT_NAME, derived_names, output_source, outputs_in
from trainhooks.formats import adapted_model, bounded_json, detect, huggingface
from trainhooks.tools.entries import dtype_name
from trainhooks.tools.run_folder import is_weights_name
from trainhooks.tools.source import Source
from trainhooks.wording import argument

log = logging.getLogger(__name__)

CONFIG = "config.json"
_DESCRIPTIVE = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".codes")
# These describe one moment of training, which an export need not be.
_LEFT_BEHIND = (RESULT_NAME, "trainer_state.json")
_CONFIG_DEPTH = 64
_PEFT_NAME = re.compile(r"(^|\.)(base_model|base_layer|prompt_encoder|modules_to_save|lora_\w+)\.")
_OF_ADAPTERS = (adapted_model.NAME, adapted_model.ADAPTER_CONFIG)


def companions(sources: Sequence[Source]) -> dict[str, bytes]:
    """The files beside each source, of which the earlier wins."""
    files: dict[str, bytes] = {}
    for folder in filter(None, map(_home, sources)):
        derived = derived_names(folder)
        for name in _names(folder):
            if name not in files and name not in derived:
                with storage.open_file(storage.join(folder, name)) as file:
                    files[name] = file.read()
    return files


def fitted(
    found: Mapping[str, bytes], names: Collection[str], dtype: torch.dtype | None, merged: Mapping[str, Any] | None
) -> dict[str, bytes]:
    """The companions as they suit weights with these names and this dtype. ``merged`` is a merged model's config."""
    files = dict(found)
    is_of_peft = adapted_model.NAME in files or b'"PeftModel' in files.get(CONFIG, b"")
    if is_of_peft and merged is None and any(map(_PEFT_NAME.search, names)):
        # With a config, from_pretrained would find none of the names that it expects, and return a random model.
        files.pop(CONFIG, None)
        log.warning(
            "These weights have PEFT's names, so from_pretrained cannot open them. Pass %s.", argument("merge", True)
        )
        return files
    if adapted_model.NAME in files:
        config = merged or adapted_model.parse(files[adapted_model.NAME]).base_config
        files = {name: data for name, data in files.items() if not name.endswith(_OF_ADAPTERS)}
        files |= {} if config is None else {CONFIG: json.dumps(config, indent=2).encode() + b"\n"}
    if dtype is not None and CONFIG in files:
        # from_pretrained would otherwise cast the weights back.
        config = bounded_json.parse(files[CONFIG], CONFIG, _CONFIG_DEPTH)
        if isinstance(config, dict):
            config |= {key: dtype_name(dtype) for key in ("dtype", "torch_dtype") if key in config}
            files[CONFIG] = json.dumps(config, indent=2).encode() + b"\n"
    return files


def _home(source: Source) -> str | None:
    if source.record is not None:
        run = storage.parent(source.path)
        return next((storage.join(run, name) for name in outputs_in(run)), None)
    folder = source.path if storage.kind(source.path) == "folder" else storage.parent(source.path)
    # A file that merely lies beside some config.json is not described by it.
    is_model = folder == source.path or is_weights_name(storage.basename(source.path))
    return folder if is_model and (output_source(folder) or CONFIG in storage.names(folder)) else None


def _names(folder: str) -> Iterator[str]:
    """All that a run put into its output, but only the descriptive files of another tool's folder."""
    ours = output_source(folder) is not None
    for name in storage.names(folder):
        is_weights = name.endswith(huggingface.INDEX) or is_weights_name(name)
        if name.startswith(".") or name in _LEFT_BEHIND or is_weights:
            continue
        path = storage.join(folder, name)
        if storage.kind(path) == "folder":
            if ours or name == "additional_chat_templates":
                inner = storage.names(path)
                yield from (f"{name}/{item}" for item in inner if storage.kind(storage.join(path, item)) == "file")
        elif name.endswith(_DESCRIPTIVE) or (ours and not name.endswith(detect.WEIGHT_ENDINGS)):
            yield name
