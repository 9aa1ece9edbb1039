"""``attach`` checks the trainer, and puts a training within a ``Run`` in the place of its ``train``."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import Trainer
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from trainhooks import CheckpointProcessor, Hook, Run, SafetensorsProcessor, UsageError
from trainhooks.compat.transformers.releases import check_release
from trainhooks.integrations.deepspeed import DeepSpeedProcessor
from trainhooks.integrations.peft import PeftProcessor
from trainhooks.integrations.toolkit import RunFactory
from trainhooks.integrations.transformers.saves import Saves
from trainhooks.integrations.transformers.training import Training

log = logging.getLogger(__name__)

# A resume names those of these that have changed.
_SETTINGS = ("learning_rate", "weight_decay", "warmup_steps", "max_grad_norm", "max_steps", "num_train_epochs", "seed")
_ONLY_DDP = "keeps its state where attach cannot reach it. Use DDP, or the Trainer's own checkpoints."


def attach(
    trainer: Trainer,
    directory: str | os.PathLike[str] | None = None,
    *,
    hooks: Iterable[Hook] | Mapping[str, Hook] | None = None,
    processor: CheckpointProcessor | None = None,
    components: Mapping[str, Any] | None = None,
    per_rank_components: Mapping[str, Any] | None = None,
    config: Any = None,
    background: bool = True,
    audit: str = "warn",
    mirror: str | os.PathLike[str] | None = None,
) -> None:
    """Give ``trainer.train()`` the saves, retention, automatic resume and preemption of a ``Run``, with its arguments.

    ``directory`` defaults to ``args.output_dir``. Without ``hooks``, the trainer's arguments say when to save and what
    to keep, and a signal saves and exits with 75. The default processor is a ``SafetensorsProcessor``, a
    ``DeepSpeedProcessor`` under DeepSpeed, or else a ``PeftProcessor`` for a PEFT model. It puts the trainer's
    tokenizer in the output folders.
    """
    if not isinstance(trainer, Trainer):
        raise UsageError(f"attach takes a transformers.Trainer, not a {type(trainer).__name__}.")
    if hasattr(trainer.train, "run_folder"):
        raise UsageError("This trainer is attached already. Call attach once, with all the hooks.")
    check_release()
    _refuse_unsupported(trainer)
    if isinstance(hooks, Iterable) and not isinstance(hooks, Mapping):
        hooks = list(hooks)
    options: dict[str, Any] = {"components": components, "per_rank_components": per_rank_components}
    options |= {"background": background, "audit": audit, "mirror": mirror}
    folder = (trainer.args.output_dir if directory is None else directory) or ""
    runs = RunFactory("trainer", folder, hooks=hooks, processor=processor, **options)
    Saves(trainer, hooks)
    own = [*(components or {}).values(), *(per_rank_components or {}).values()]
    if trainer.args.push_to_hub and trainer.args.hub_strategy != "end" and trainer.is_world_process_zero():
        log.warning("With attach, push_to_hub uploads nothing during training. Call trainer.push_to_hub() after it.")

    def new_run(*parts: Mapping[str, Any], **objects: Any) -> Run:
        # With model_init there is a new model for each training, so the processor is chosen only now.
        settings = {name: getattr(trainer.args, name) for name in _SETTINGS} if config is None else config
        chosen = processor or _default_processor(trainer)
        return runs.build(*parts, processor=chosen, config=settings, **objects)

    original = trainer.train

    @functools.wraps(original)
    def train(*arguments: Any, **keywords: Any) -> Any:
        _refuse_call(folder, **{**dict(zip(("resume_from_checkpoint", "trial"), arguments, strict=False)), **keywords})
        _refuse_unsupported(trainer)
        with Training(trainer, new_run, Saves(trainer, hooks), own).in_charge():
            return original(*arguments, **keywords)

    vars(train)["run_folder"] = folder
    vars(trainer)["train"] = train


def _default_processor(trainer: Any) -> CheckpointProcessor:
    candidates = (trainer.processing_class, getattr(trainer.data_collator, "tokenizer", None))
    tokenizer = next((item for item in candidates if hasattr(item, "save_pretrained")), None)
    if trainer.is_deepspeed_enabled:
        return DeepSpeedProcessor(tokenizer=tokenizer)
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    # A model may keep peft_config after its adapters have been merged and unloaded.
    if getattr(model, "peft_config", None) and any(
        type(part).__module__.startswith("peft.") for part in model.modules()
    ):
        return PeftProcessor(tokenizer=tokenizer)
    return SafetensorsProcessor(tokenizer=tokenizer)


def _refuse_call(folder: object, resume_from_checkpoint: object = None, trial: object = None, **_: object) -> None:
    if resume_from_checkpoint:
        raise UsageError(
            f"Leave out resume_from_checkpoint: an attached trainer resumes by itself from {folder}, from a "
            "checkpoint-N there too. To start from another run, pass attach a LoadCheckpointHook(resume_from=...)."
        )
    if trial is not None:
        raise UsageError(
            "An attached trainer cannot run hyperparameter_search, because each trial would resume the one before. "
            "Search without attach, or build a trainer with a folder of its own for each trial."
        )


def _refuse_unsupported(trainer: Any) -> None:
    args, parallelism = trainer.args, getattr(trainer.accelerator, "parallelism_config", None)
    is_split = parallelism is not None and parallelism.total_size > parallelism.dp_replicate_size
    optimizer = str(getattr(args.optim, "value", args.optim))
    refusals = {
        f"FSDP {_ONLY_DDP}": trainer.is_fsdp_enabled or args.fsdp,
        f"A model that is sharded by parallelism_config, or as it is loaded, {_ONLY_DDP}": (
            is_split or getattr(trainer, "is_distributed_loading_by_transformers", False)
        ),
        f"XLA {_ONLY_DDP}": args.device.type == "xla",
        f"SageMaker's model parallelism {_ONLY_DDP}": is_sagemaker_mp_enabled(),
        f"optim={optimizer!r} keeps its state in hooks on the parameters, where it cannot be saved. "
        "Use the variant without '_layerwise'.": optimizer.endswith("_layerwise"),
        "auto_find_batch_size may choose another batch size at each launch, so a resume would not be exact. "
        "Set per_device_train_batch_size instead.": args.auto_find_batch_size,
        "enable_jit_checkpoint saves in the middle of a step, and ends the training. "
        "Leave it out: an attached trainer saves on SIGTERM by itself.": args.enable_jit_checkpoint,
        "ignore_data_skip asks for a resume that repeats data. "
        "Leave it out: an attached trainer carries on from the exact batch.": args.ignore_data_skip,
    }
    for message, applies in refusals.items():
        if applies:
            raise UsageError(message)
