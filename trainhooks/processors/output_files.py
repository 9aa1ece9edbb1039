"""The files that accompany the weights in an output folder."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from trainhooks import storage
from trainhooks.errors import StorageError
from trainhooks.processors import peft_models
from trainhooks.state.training import TrainingState, live_state
from trainhooks.storage.backend import TEMPORARY_SUFFIX
from trainhooks.tensors.names import unwrap


def contents(state: TrainingState, tokenizer: Any, *, beside: str) -> dict[str, bytes]:
    files = {"configuration.json": json.dumps(live_state(state).config or {}, indent=2).encode() + b"\n"}
    model: Any = unwrap(state.model)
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
