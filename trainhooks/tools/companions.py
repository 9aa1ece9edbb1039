"""The config and tokenizer files that go with exported weights into a Hugging Face folder."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

import torch

from trainhooks import storage
from trainhooks.folder.outputs import RESULT_NAME, output_source
from trainhooks.formats import bounded_json, detect, huggingface
from trainhooks.tools.entries import dtype_name
from trainhooks.tools.run_folder import is_weights_name, outputs_in
from trainhooks.tools.source import Source

CONFIG = "config.json"
_DESCRIPTIVE = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".codes")
# These describe one moment of training, which an export need not be.
_LEFT_BEHIND = (RESULT_NAME, "trainer_state.json")
_CONFIG_DEPTH = 64


def companions(sources: Sequence[Source], dtype: torch.dtype | None) -> dict[str, bytes]:
    """The files beside each source, of which the earlier wins. ``dtype`` replaces the one in the config."""
    files: dict[str, bytes] = {}
    for folder in filter(None, map(_home, sources)):
        for name in _names(folder):
            if name not in files:
                with storage.open_file(storage.join(folder, name)) as file:
                    files[name] = file.read()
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
