"""Where a DeepSpeed engine keeps its state under ZeRO.

Its ``save_checkpoint`` writes pickles of its own classes to a local folder, in the foreground, and drops gradients that
are being accumulated. So this reads the attributes that it reads, and writes them between the same two events.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from trainhooks.compat.deepspeed_objects import class_names, is_partitioned
from trainhooks.errors import UsageError

STAGE_1_AND_2, STAGE_3, BF16 = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer"
# The `deepspeed` extra has the same.
RELEASE = (0, 20)
_COUNTERS = (
    *("global_steps", "global_samples", "skipped_steps", "micro_steps", "_unmanaged_backward_count"),
    *("_is_gradient_accumulation_boundary", "_step_applied", "_global_grad_norm"),
)
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass(frozen=True)
class Partition:
    """A flat tensor that this rank's optimizer steps, and the same values in the model's dtype."""

    master: torch.Tensor
    weights: torch.Tensor
    group: int


@dataclass(frozen=True)
class Share:
    """Element ``i`` of the flattened parameter is the charge of rank ``(offset + i) // chunk``.

    This rank holds ``values``, which begin at element ``first``. If the parameter trains, each rank has its elements
    in the partition of that number, at ``base + (offset + i) % chunk``.
    """

    shape: torch.Size
    values: torch.Tensor
    first: int
    offset: int
    chunk: int
    partition: int | None = None
    base: int = 0


class ZeroEngine:
    def __init__(self, engine: Any) -> None:
        _check_release(sys.modules["deepspeed"].__version__)
        self.engine, self.zero = engine, engine.optimizer
        self.kind = next(iter(class_names(self.zero)), None)
        if (obstacle := self._obstacle()) is not None:
            raise UsageError(obstacle)
        self.module: torch.nn.Module = engine.module
        self.optimizer: torch.optim.Optimizer = self.zero.optimizer
        self.scheduler: Any = engine.lr_scheduler

    @property
    def accumulation(self) -> int:
        return int(self.engine.gradient_accumulation_steps())

    def partitions(self) -> list[Partition]:
        zero, rank = self.zero, dist.get_rank()
        if getattr(zero, "offloaded_states", None):
            raise UsageError("The engine's state is offloaded. Call reload_states() before anything that may save.")
        if self.kind == STAGE_3:
            pairs = zip(zero.fp32_partitioned_groups_flat, zero.fp16_partitioned_groups_flat, strict=True)
            return [Partition(*pair, zero.sub_group_to_group_id[index]) for index, pair in enumerate(pairs)]
        masters, weights = (
            (zero.fp32_groups_flat_partition, zero.bf16_partitioned_groups)
            if self.kind == BF16
            else (zero.single_partition_of_fp32_groups, zero.parallel_partitioned_bit16_groups)
        )
        return [Partition(master, weights[index][rank], index) for index, master in enumerate(masters)]

    def shares(self) -> dict[int, Share]:
        """By the parameter's id. One that is left out is frozen, whole on every rank, and no plain block of memory."""
        places = {id(parameter): place for parameter, *place in self._places()}
        found = {}
        for parameter in self.module.parameters():
            if is_partitioned(parameter):
                found[id(parameter)] = _partitioned(parameter, *places.get(id(parameter), ()))
            elif id(parameter) in places:
                partition, offset, chunk = places[id(parameter)]
                found[id(parameter)] = Share(parameter.shape, parameter.detach().view(-1), 0, offset, chunk, partition)
            elif type(parameter) is torch.nn.Parameter and parameter.is_contiguous():
                chunk = -(-parameter.numel() // dist.get_world_size())
                found[id(parameter)] = Share(parameter.shape, parameter.detach().view(-1), 0, 0, chunk)
        return found

    def _places(self) -> Iterator[tuple[Any, ...]]:
        """Each parameter that trains, with its partition and its place. Up to ZeRO-2, also the partition's size."""
        zero = self.zero
        for index, partition in enumerate(self.partitions()):
            if self.kind == STAGE_3:
                group = zero.fp16_groups[index]
                bases = itertools.accumulate((item.partition_numel() for item in group), initial=0)
                yield from zip(group, itertools.repeat(index), bases, strict=False)
                continue
            if self.kind == BF16:
                group = zero.bf16_groups[index]
                offsets = itertools.accumulate((item.numel() for item in group), initial=0)
            else:
                group, offsets = zero.round_robin_bit16_groups[index], zero.round_robin_bit16_offsets[index]
            yield from zip(group, itertools.repeat(index), offsets, itertools.repeat(partition.master.numel()))

    @contextlib.contextmanager
    def writing_weights(self) -> Iterator[None]:
        """A collective. ZeRO-3 keeps small parameters gathered, and has to gather them again from the new values."""
        if self.kind == STAGE_3:
            self.zero.checkpoint_event_prologue()
        yield
        if self.kind == STAGE_3:
            # hpZ gathers from a second copy, which the epilogue drops only for the parameters that train.
            for parameter in filter(is_partitioned, list[Any](self.module.parameters())):
                parameter.ds_secondary_tensor = None
            self.zero.checkpoint_event_epilogue()

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """A collective. The whole model is there to be changed, and the master weights then follow it."""
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(self.module.parameters()), modifier_rank=0):
            yield
        self.zero.refresh_fp32_params()

    def counters(self) -> dict[str, Any]:
        scaler, autocast = self._scalers()
        return {
            "engine": {name: getattr(self.engine, name) for name in _COUNTERS},
            "overflow": bool(getattr(self.zero, "overflow", False)),
            "loss_scale": scaler and {name: getattr(scaler, name) for name in _LOSS_SCALE},
            "autocast_scale": autocast and autocast.state_dict(),
        }

    def set_counters(self, stored: Mapping[str, Any], *, accumulation: int) -> None:
        engine, (scaler, autocast) = self.engine, self._scalers()
        vars(engine).update({name: stored["engine"][name] for name in _COUNTERS})
        if accumulation != self.accumulation:
            engine.micro_steps = engine.global_steps * self.accumulation
        self.zero.overflow = stored["overflow"]
        if scaler and stored["loss_scale"]:
            vars(scaler).update({name: stored["loss_scale"][name] for name in _LOSS_SCALE})
        if autocast and stored["autocast_scale"]:
            autocast.load_state_dict(stored["autocast_scale"])
        # DeepSpeed's schedulers store only their count, and get_last_lr would fail until their next step.
        if class_names(self.scheduler) and engine.global_steps > engine.skipped_steps:
            self.scheduler._last_lr = [group["lr"] for group in self.optimizer.param_groups]

    def _scalers(self) -> tuple[Any, Any]:
        scaler = getattr(self.zero, "loss_scaler", None)
        is_dynamic = getattr(scaler, "dynamic", False)
        return scaler if is_dynamic else None, getattr(self.zero, "torch_autocast_gradscaler", None)

    def note_new_state(self) -> None:
        """The optimizer's state has been replaced."""
        if self.kind != STAGE_3:
            # The safe_get_ functions read views of it, which the next step makes again.
            self.zero._hp_optimizer_states_linked = False
            if all(self.optimizer.state.get(item.master) for item in self.partitions()):
                self.zero._lazy_init_hp_params_optimizer_state()
        kinds, masters = class_names(self.optimizer), [item.master for item in self.partitions()]
        if "DeepSpeedCPUAdam" in kinds or ("FusedAdam" in kinds and masters[0].is_cpu):
            self._catch_up_bias_correction(max(self.optimizer.state.get(item, {}).get("step", 0) for item in masters))

    def _catch_up_bias_correction(self, steps: int) -> None:
        """The CPU kernel multiplies its own powers of the betas at each step. After a jump, pow() gives other bits."""
        optimizer = self.optimizer
        groups, state = optimizer.param_groups, optimizer.state
        # Where the betas change from call to call, it takes pow() every time.
        is_cycled = getattr(self.scheduler, "cycle_momentum", False) or "max_momentum" in groups[0]
        if is_cycled or len({tuple(group["betas"]) for group in groups}) > 1:
            return
        dummy = torch.zeros(1, requires_grad=True)
        dummy.grad = torch.zeros(1)
        optimizer.param_groups, optimizer.state = [{**groups[0], "params": [dummy]}], type(state)(dict)
        # Without the wrapper that calls the step hooks.
        step = inspect.unwrap(type(optimizer).step)
        try:
            with torch.no_grad():
                for _ in range(int(steps)):
                    step(optimizer)
        finally:
            optimizer.param_groups, optimizer.state = groups, state

    def _obstacle(self) -> str | None:
        engine, zero = self.engine, self.zero
        if (kind := class_names(engine)[0]) != "DeepSpeedEngine":
            return _unsupported(f"a {kind}")
        if not engine.zero_optimization():
            return "DeepSpeedProcessor needs ZeRO. Set zero_optimization.stage to 1, which trains the same model."
        if self.kind not in (STAGE_1_AND_2, STAGE_3, BF16):
            return _unsupported(f"an engine whose optimizer is a {type(zero).__name__}")
        config, groups = engine._config.zero_config, zero.optimizer.param_groups
        features = {
            "mixture-of-experts layers": engine.has_moe_layers,
            "tensor or model parallelism": engine.mp_world_size > 1
            or engine.autotp_size() > 1
            or dist.get_world_size(zero.dp_process_group) != dist.get_world_size(),
            "offload to NVMe": any(
                item is not None and item.device == "nvme" for item in (config.offload_optimizer, config.offload_param)
            ),
            "an offload ratio below 1": getattr(zero, "backup_optimizer", None) is not None,
            "quantized frozen weights": config.zero_quantized_nontrainable_weights,
            "Muon": getattr(zero, "use_muon", False) or any(group.get("use_muon") for group in groups),
            "curriculum learning or random-LTD": engine.data_efficiency_enabled(),
            "ZenFlow": engine.zenflow,
            "DeepCompile": engine.is_deepcompile_enabled(),
        }
        if feature := next((name for name, is_used in features.items() if is_used), None):
            return _unsupported(f"an engine with {feature}")
        own = set(map(id, engine.module.parameters()))
        if any(id(parameter) not in own for parameter, *_ in self._places()):
            return "The engine trains a parameter that is not its module's. Register it in the module."
        return None


def _check_release(version: str) -> None:
    """Where the gradients are kept has changed from release to release, and looking in vain would not show."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) != RELEASE:
        raise UsageError(
            f"DeepSpeedProcessor knows where DeepSpeed {RELEASE[0]}.{RELEASE[1]} keeps its state, and this is "
            f"{version}. Run `pip install 'trainhooks[deepspeed]'`."
        )


def _partitioned(parameter: Any, partition: int | None = None, base: int = 0) -> Share:
    if parameter.ds_tensor.dtype != parameter.dtype:
        raise UsageError(_unsupported("an engine with quantized weights"))
    chunk = parameter.partition_numel()
    first = min(chunk * dist.get_rank(), parameter.ds_numel)
    values = parameter.ds_tensor.detach().view(-1)[: parameter.ds_numel - first]
    return Share(torch.Size(parameter.ds_shape), values, first, 0, chunk, partition, base)


def _unsupported(what: str) -> str:
    return f"DeepSpeedProcessor cannot save {what}. Do without that, or use the engine's own save_checkpoint."
