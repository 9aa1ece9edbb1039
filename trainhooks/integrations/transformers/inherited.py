"""Find the ``checkpoint-N`` to carry on from, in a folder that a plain ``Trainer`` has written to."""

from __future__ import annotations

import json
import logging
import re
import zipfile
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from safetensors import SafetensorError, safe_open
from transformers import TrainerState

from trainhooks import DamageError, UsageError

log = logging.getLogger(__name__)

# The trainer writes this file last.
_STATE = "trainer_state.json"
_WEIGHTS = ("*model.safetensors", "*model.bin", "*.index.json", "*/adapter_model.*")


def newest_whole(directory: str, args: Any) -> tuple[str, TrainerState] | None:
    """A collective. None means that no save was ever finished there."""
    folders = [path for path in Path(directory).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    if saved := sorted(filter(_is_deepspeeds, folders), key=_step):
        raise UsageError(
            f"{saved[-1]} is DeepSpeed's own checkpoint, whose optimizer state attach cannot take over. Finish without "
            "attach, or use another folder with a LoadCheckpointHook(resume_from=that, load_all_state=False)."
        )
    problems, found = {}, None
    for folder in sorted(folders, key=_step, reverse=True):
        if (problem := _problem(folder, args.world_size)) is None:
            found = folder
            break
        problems[folder] = f"{folder} {problem}."
    if len(set(gather_object([found and found.name]))) > 1:
        raise UsageError(f"The ranks see different checkpoint-N folders in {directory}. Put them on a shared disk.")
    if found is None and (len(problems) > 1 or any(_was_finished(folder) for folder in problems)):
        raise DamageError(
            f"None of the Trainer's checkpoints can be resumed, and none was changed. {' '.join(problems.values())} "
            "Use another folder, and build the model with from_pretrained if one of them has whole weights."
        )
    for problem in problems.values() if args.process_index == 0 else ():
        log.warning("Passing over one of the Trainer's checkpoints: %s", problem)
    return None if found is None else (str(found), TrainerState.load_from_json(str(found / _STATE)))


def _step(folder: Path) -> int:
    return int(folder.name.partition("-")[2])


def _is_deepspeeds(folder: Path) -> bool:
    return _was_finished(folder) and any(folder.glob("global_step*/*_states.pt"))


def _was_finished(folder: Path) -> bool:
    return (folder / _STATE).is_file() and not (folder / "checkpoint-is-incomplete.txt").exists()


def _problem(folder: Path, world_size: int) -> str | None:
    if not _was_finished(folder):
        return "was not written to its end"
    random = [f"rng_state_{rank}.pth" for rank in range(world_size)] if world_size > 1 else ["rng_state.pth"]
    for name in ("optimizer.pt", "scheduler.pt", *random):
        if not (folder / name).is_file():
            return f"lacks {name}" + (", and may be of another number of ranks" if name in random else "")
    if not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        return "has no weights"
    for file in sorted(folder.rglob("*")):
        try:
            _check(file)
        except (ValueError, KeyError, EOFError, FileNotFoundError, SafetensorError, zipfile.BadZipFile) as error:
            return f"has a damaged {file.name} ({error})"
    return None


def _check(file: Path) -> None:
    """As far as its format allows: safetensors has no checksum, and shows only a wrong length."""
    if file.suffix == ".safetensors":
        with safe_open(file, "pt"):
            pass
    elif file.suffix in (".pt", ".pth") or file.name.endswith("model.bin"):
        with zipfile.ZipFile(file) as archive:
            if (member := archive.testzip()) is not None:
                raise ValueError(f"the CRC of {member} is wrong")
    elif file.name == _STATE:
        json.loads(file.read_bytes())
    elif file.name.endswith(".index.json"):
        for shard in set(json.loads(file.read_bytes())["weight_map"].values()):
            (file.parent / shard).stat()
