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
from trainhooks.state.training import TrainingState, live_state
from trainhooks.storage.backend import TEMPORARY_SUFFIX
from trainhooks.tensors.names import unwrap


def contents(state: TrainingState, tokenizer: Any, *, beside: str) -> dict[str, bytes]:
    files = {"configuration.json": json.dumps(live_state(state).config or {}, indent=2).encode() + b"\n"}
    model: Any = unwrap(state.model)
    savers = [] if tokenizer is None else [tokenizer]
    if hasattr(getattr(model, "config", None), "save_pretrained"):
        # from_pretrained reads these two, which the model's own save_pretrained sets on the live config.
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        config.dtype = getattr(model, "dtype", None)
        savers.append(config)
        if hasattr(getattr(model, "generation_config", None), "save_pretrained"):
            savers.append(model.generation_config)
    if savers:
        with scratch_folder(beside) as scratch:
            for saver in savers:
                saver.save_pretrained(scratch)
            files |= files_in(scratch)
    return files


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
