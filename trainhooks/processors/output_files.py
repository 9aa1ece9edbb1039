"""The files that accompany the weights in an output folder."""

from __future__ import annotations

import contextlib
import copy
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from trainhooks import storage
from trainhooks.errors import StorageError
from trainhooks.formats.manifest import MAX_BYTES, parse_json
from trainhooks.processors import peft_models
from trainhooks.state.training import TrainingState, live_state
from trainhooks.storage.backend import TEMPORARY_SUFFIX
from trainhooks.tensors.names import unwrap

log = logging.getLogger(__name__)

# These differ between machines and versions, and say nothing of what the model computes.
_INCIDENTAL = re.compile(r"version$|path$|^_|^use_cache$|^auto_mapping$")


def contents(state: TrainingState, tokenizer: Any, *, beside: str) -> dict[str, bytes]:
    files = {"configuration.json": json.dumps(live_state(state).config or {}, indent=2).encode() + b"\n"}
    model: Any = unwrap(live_state(state).model)
    with scratch_folder(beside) as scratch:
        if tokenizer is not None:
            tokenizer.save_pretrained(scratch)
        if (adapted := peft_models.find(model)) is not None:
            peft_models.describe(model, adapted, _config_of(peft_models.base_of(adapted)), scratch)
            model = peft_models.base_of(adapted)
        elif (config := _config_of(model)) is not None:
            config.save_pretrained(scratch)
        if _config_of(model) is not None and hasattr(getattr(model, "generation_config", None), "save_pretrained"):
            model.generation_config.save_pretrained(scratch)
        return files | files_in(scratch)


def _config_of(model: Any) -> Any:
    """A transformers model's config. None for any other model."""
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return None
    # from_pretrained reads these two, which the model's own save_pretrained sets on the live config.
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = getattr(model, "dtype", None)
    return config


@contextlib.contextmanager
def scratch_folder(beside: str) -> Iterator[str]:
    """A local folder, inside ``beside`` if that is local: TMPDIR may be unusable."""
    try:
        folder = mkdtemp(TEMPORARY_SUFFIX, ".", beside if storage.is_local(beside) else None)
    except OSError as error:
        raise StorageError(error.errno, f"Cannot make a temporary folder for {beside}: {error}.") from error
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def files_in(folder: str) -> dict[str, bytes]:
    """Every file below a local folder, by its relative path."""
    return {
        os.path.relpath(path, folder): path.read_bytes() for path in sorted(Path(folder).rglob("*")) if path.is_file()
    }


def warn_of_other_settings(folder: str, files: Mapping[str, bytes]) -> None:
    """A setting such as LoRA's alpha changes what the same weights compute, and no check of their shapes shows it."""
    for name in [name for name in files if name.rpartition("/")[2] in ("config.json", "adapter_config.json")]:
        try:
            old, new = parse_json(storage.read_bytes(storage.join(folder, name), MAX_BYTES)), parse_json(files[name])
        except StorageError:
            continue
        if isinstance(old, dict) and isinstance(new, dict):
            keys = [key for key in new if old.get(key, new[key]) != new[key] and not _INCIDENTAL.search(key)]
            if changes := [f"{key}: {old[key]!r:.60} -> {new[key]!r:.60}" for key in keys[:10]]:
                log.warning(
                    "The model is set up otherwise than in the last launch (%s). If the run resumes, that holds for "
                    "its training and in each output's %s, even beside older weights. Change it back to undo this.",
                    *("; ".join(changes), name),
                )
