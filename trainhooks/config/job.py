"""One job of ``trainhooks train``: from its composed config to a trainer."""

from __future__ import annotations

import difflib
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from accelerate.utils import set_seed
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from torch.utils.data import DataLoader, Dataset, IterableDataset

from trainhooks import BestCheckpointHook, EpochTrainer, Hook, storage
from trainhooks.compat import accelerate_state
from trainhooks.config.folders import job_folder
from trainhooks.config.targets import build, check, lacks_argument, plain
from trainhooks.errors import UsageError
from trainhooks.folder.catalogue import list_checkpoints
from trainhooks.hooks import arguments
from trainhooks.state.public_config import config_changes, public_config

log = logging.getLogger(__name__)

_DEFAULT_FOLDER = "runs/default"
_REQUIRED = ("run_dir", "seed", "model", "data", "optimizer", "trainer")
_SECTIONS = (*_REQUIRED, "scheduler", "loss", "loader", "processor", "hooks")
# Settings that say where, for how long and how fast a run goes. Changing one does not make it another run.
_OPERATIONAL = re.compile(
    r"(run_dir|hooks|processor|scheduler\.T_max"
    r"|trainer\.(max_epochs|max_steps|background|audit|mirror|validate_every|validate_every_steps)"
    r"|loader\.(num_workers|pin_memory|persistent_workers|prefetch_factor))\b"
)
# An argument of the scheduler with this value gets the number of times that the scheduler will step.
_RUN_LENGTH = "run_length"
_LONGEST_CONFIG = 64 << 20


def build_trainer(cfg: DictConfig, hooks: Mapping[str, Hook], swept: Sequence[str]) -> EpochTrainer:
    _check_sections(cfg)
    folder_of = partial(job_folder, cfg, names_member=lambda key: not _OPERATIONAL.match(key), swept=swept)
    directory, settings = folder_of("run_dir"), plain(cfg.trainer)
    if isinstance(settings, dict) and isinstance(settings.get("mirror"), str):
        settings["mirror"] = folder_of("trainer.mirror")
    _refuse_another_run(cfg, directory)
    seed = arguments.whole(cfg.seed, "seed", least=0)
    if seed >= 2**32:
        raise UsageError(f"seed must be below 2**32, not {seed}.")
    set_seed(seed)
    model = _optional(cfg, "model")
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"model gives a {type(model).__name__}. Its _target_ must give a torch.nn.Module.")
    train, val = _splits(plain(cfg.data))
    if val is None:
        _refuse_ranking_by_validation(hooks)
    optimizer = build(plain(cfg.optimizer), "optimizer", [item for item in model.parameters() if item.requires_grad])
    options = {"seed": seed, **(plain(cfg.get("loader")) or {})}
    # Accelerate keeps the precision of the previous member of a sweep, and refuses another.
    accelerate_state.forget_settings()
    trainer: EpochTrainer = build(
        _without_unknown_defaults(settings),
        "trainer",
        directory,
        model=model,
        optimizer=optimizer,
        lr_scheduler=_scheduler(plain(cfg.get("scheduler")), optimizer),
        loss=_optional(cfg, "loss"),
        train_loader=_loader(train, options),
        val_loader=None if val is None else _loader(val, options | {"shuffle": False, "drop_last": False}),
        hooks=hooks,
        processor=_processor(plain(cfg.get("processor"))),
        config=cfg,
    )
    return trainer


def _optional(cfg: DictConfig, key: str) -> Any:
    node = plain(cfg.get(key))
    return build(node, key) if node else None


def _scheduler(node: Any, optimizer: Any) -> Any:
    """The scheduler, or a function that builds it: only the trainer knows how many batches each rank gets."""
    if not (sized := [key for key, value in node.items() if value == _RUN_LENGTH] if isinstance(node, dict) else []):
        return build(node, "scheduler", optimizer) if node else None
    return lambda length: build(node | dict.fromkeys(sized, length), "scheduler", optimizer)


def _without_unknown_defaults(node: Any) -> Any:
    # Our config has these keys, and a user's class that takes the place of ours need not know them.
    for key, default in {"max_steps": None, "validate_every_steps": None, "audit": "warn", "mirror": None}.items():
        if isinstance(node, dict) and node.get(key, ...) == default and lacks_argument(node, key, "trainer"):
            del node[key]
    return node


def _processor(node: Any) -> Any:
    # Our config has these keys, and a user's class that takes the place of ours need not know them.
    for key, unset in {"skip_frozen": False, "output_from": None}.items():
        if isinstance(node, dict) and node.get(key, ...) is unset and lacks_argument(node, key, "processor"):
            del node[key]
    return build(node, "processor") if node else None


def _check_sections(cfg: DictConfig) -> None:
    raw: Any = OmegaConf.to_container(cfg, resolve=False)
    text = " ".join(re.findall(r"\$\{[^}]*", str(raw)))
    for key in map(str, cfg):
        if key in _SECTIONS or re.search(rf"[{{:]\s*{re.escape(key)}\b", text):
            continue
        inner = [f"{name}.{key}" for name in _SECTIONS if isinstance(raw.get(name), dict) and key in raw[name]]
        if meant := inner or difflib.get_close_matches(key.lower(), _SECTIONS, 1, 0.75):
            log.warning("trainhooks does not read the config's %r. Did you mean %r?", key, meant[0])
    if missing := [key for key in _REQUIRED if key not in cfg]:
        raise UsageError(
            f"The config has no value for {', '.join(missing)}. A config of your own starts with "
            "`defaults: [trainhooks, _self_]`."
        )
    if not isinstance(cfg.get("loader") or {}, Mapping):
        raise UsageError("loader must hold DataLoader's arguments, as in loader.batch_size=32.")


def _refuse_another_run(cfg: DictConfig, directory: str) -> None:
    """Nobody chose the default folder, so its checkpoints may be those of another experiment."""
    overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides.task)
    if cfg.run_dir != _DEFAULT_FOLDER or any(text.lstrip("+").startswith("run_dir=") for text in overrides):
        return
    path = storage.join(directory, "output", "configuration.json")
    if storage.kind(path) != "file" or not list_checkpoints(directory):
        return
    try:
        stored = dict(json.loads(storage.read_bytes(path, _LONGEST_CONFIG)))
    except (ValueError, TypeError):
        log.warning("%s is damaged, so it cannot tell whether this is the same run.", path)
        return
    if changes := [item for item in config_changes(stored, public_config(cfg)) if not _OPERATIONAL.match(item)]:
        raise UsageError(
            f"{directory} holds a run with other settings ({'; '.join(changes[:5])}). Start a new one with "
            f"run_dir=runs/NAME, or carry that one on with run_dir={_DEFAULT_FOLDER}."
        )


def _refuse_ranking_by_validation(hooks: Mapping[str, Hook]) -> None:
    for name, hook in hooks.items():
        if isinstance(hook, BestCheckpointHook) and hook.metric_key.startswith("val/"):
            raise UsageError(
                f"hooks.{name} ranks {hook.metric_key!r}, but data gives nothing to validate on. Return (train, val), "
                f"or remove the hook with '~hooks.{name}'."
            )


def _splits(node: Any) -> tuple[Any, Any]:
    if isinstance(node, Mapping) and "_target_" not in node and "train" in node:
        splits = [name for name in ("train", "val", "validation", "valid") if node.get(name)]
        data: Any = {name: build(node[name], f"data.{name}") for name in splits}
    else:
        data = build(node, "data")
    if isinstance(data, Mapping):
        if "train" not in data or ("val" not in data and len(data) > 1):
            raise UsageError(f"data gives {list(data)}. It must give 'train', and may give 'val'.")
        return data["train"], data.get("val")
    if isinstance(data, (tuple, list)) and len(data) > 2 and isinstance(data[0], (Dataset, DataLoader)):
        raise UsageError(f"data gives {len(data)} data sets. It must give one, or (train, val).")
    return (data[0], data[1]) if isinstance(data, (tuple, list)) and len(data) == 2 else (data, None)


def _loader(data: Any, options: Mapping[str, Any]) -> Iterable[Any]:
    if isinstance(data, DataLoader):
        return data
    is_stream = isinstance(data, IterableDataset)
    if not (is_stream or (hasattr(data, "__getitem__") and hasattr(data, "__len__"))):
        raise UsageError(
            f"data gives a {type(data).__name__}, where a DataLoader, an IterableDataset or a data set with a length "
            "is needed."
        )
    if not is_stream and not len(data):
        raise UsageError(f"data gives a {type(data).__name__} that has no samples.")
    if options.get("batch_size") is not None:
        options = {**options, "batch_size": arguments.whole(options["batch_size"], "loader.batch_size")}
    for_any_loader = {key: value for key, value in options.items() if key not in ("seed", "shard")}
    node = {"_target_": "torch.utils.data.DataLoader", **for_any_loader}
    # ResumableLoader passes on what it does not know, so only DataLoader's signature tells a misspelt name.
    check(node, "loader", 1)
    if not is_stream:
        node = {"_target_": "trainhooks.ResumableLoader", "shuffle": True, **options}
    loader: Iterable[Any] = build(node, "loader", data)
    return loader
