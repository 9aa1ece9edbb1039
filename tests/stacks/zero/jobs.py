"""A tiny job under DeepSpeed, and its state as DeepSpeed's own functions give it."""

import contextlib
import itertools
import logging

import torch
import torch.distributed as dist
from torch import nn

import trainhooks as th
from tests.ranks.jobs import Tied, from_all
from tests.stacks.zero.installation import import_deepspeed
from tests.training import Augmented, assert_same, seed_everything
from trainhooks.integrations.deepspeed import DeepSpeedProcessor

BF16 = {"bf16": {"enabled": True}}
# The first steps overflow, and the scale then grows again.
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 17, "loss_scale_window": 2, "hysteresis": 2}}
WIDE_GRADIENTS = {**BF16, "data_types": {"grad_accum_dtype": "fp32"}}
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.05, "warmup_num_steps": 6}}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
BATCHES = 3


class Centre(nn.Module):
    """Its buffer differs from rank to rank. BatchNorm would fail, since DeepSpeed leaves buffers in full precision."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(5))

    def forward(self, x):
        self.mean.lerp_(x.detach().to(self.mean.dtype).mean(0), 0.5)
        return x - self.mean.to(x.dtype)


class Net(Tied):
    """It also has a frozen layer, and an attribute that only the audit stores."""

    def __init__(self):
        super().__init__()
        self.backbone[1] = Centre()
        self.frozen, self.calls = nn.Linear(2, 2).requires_grad_(False), 0

    def forward(self, x):
        self.calls += 1
        return self.frozen(super().forward(x)) * (1 + 1 / self.calls)


def adamw(model):
    trained = [value for value in model.parameters() if value.requires_grad]
    groups = [{"params": [value for value in trained if value.ndim == ndim]} for ndim in (1, 2)]
    return torch.optim.AdamW([groups[0] | {"weight_decay": 0.0}, groups[1]], lr=0.05)


def config_for(stage, accumulation=1, zero=None, **more):
    # The default buckets take gigabytes. Under ZeRO-3 the biases stay gathered, and the weights do not.
    sizes = {"reduce_bucket_size": 40, "allgather_bucket_size": 40, "stage3_param_persistence_threshold": 6}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, **sizes, "stage3_prefetch_bucket_size": 40, **(zero or {})},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **more,
    }


class StopAt(th.Hook):
    """Saves and exits at the safe point of this number, counted within the launch."""

    def __init__(self, number):
        self.numbers, self.number = itertools.count(1), number

    def after_step(self, context):
        if next(self.numbers) == self.number:
            context.request_stop(exit_code=75)

    after_epoch = after_step


class Job:
    def __init__(self, directory, stage, *, seed=0, model=Net, optimizer=adamw, **config):
        seed_everything(seed)
        self.directory, self.deepspeed, module = directory, import_deepspeed(), model()
        built = optimizer(module)
        scheduler = None if "scheduler" in config else torch.optim.lr_scheduler.StepLR(built, 2, 0.5)
        self.engine = self.deepspeed.initialize(
            model=module, optimizer=built, lr_scheduler=scheduler, config=config_for(stage, **config)
        )[0]
        self.saves = th.CheckpointHook(keep_last=2)
        samples = Augmented(4 * BATCHES * dist.get_world_size())
        self.loader = th.ResumableLoader(samples, batch_size=4, shuffle=True, seed=0)
        seed_everything(seed + 1 + dist.get_rank())

    def open(self, hooks=(), **arguments):
        hooks = [self.saves, *hooks]
        arguments = {"processor": DeepSpeedProcessor(), "audit": "error", **arguments}
        return th.Run(self.directory, model=self.engine, hooks=hooks, **arguments)

    def step(self, x, y):
        dtype = next(self.engine.parameters()).dtype
        self.engine.backward(nn.functional.mse_loss(self.engine(x.to(dtype)).float(), y))
        self.engine.step()

    def train(self, epochs=2, hooks=(), **arguments):
        with self.open(hooks, **arguments) as self.run:
            for _ in self.run.epochs(epochs):
                for batch in self.run.batches(self.loader):
                    self.step(*batch)
                    self.run.step_end()
        return self

    def train_without_a_run(self, epochs=2):
        for epoch in range(epochs):
            self.loader.set_epoch(epoch)
            for batch in self.loader:
                self.step(*batch)
        return self

    def outcome(self):
        engine = self.engine
        counters = (engine.global_steps, engine.global_samples, engine.skipped_steps, engine.micro_steps)
        rates = [group["lr"] for group in engine.optimizer.param_groups]
        return {**state_of(engine), "counters": counters, "rates": rates, "calls": engine.module.calls}


def weights_of(engine):
    with import_deepspeed().zero.GatheredParameters(list(engine.module.parameters())):
        return {name: value.clone() for name, value in engine.module.state_dict().items()}


def state_of(engine, keys=("exp_avg", "exp_avg_sq")):
    utils = import_deepspeed().utils
    if engine.zero_optimization_stage() < 3:
        # DeepSpeed links the views that these functions read too early, when only the first group has stepped.
        engine.optimizer._relink_hp_params_optimizer_state()
    trained = {name: value for name, value in engine.module.named_parameters() if value.requires_grad}
    return {
        "weights": weights_of(engine),
        "master": {name: utils.safe_get_full_fp32_param(value).clone() for name, value in trained.items()},
        **{
            key: {name: utils.safe_get_full_optimizer_state(value, key).clone() for name, value in trained.items()}
            for key in keys
        },
    }


def resumed_at_every_stop(build, epochs=2, **arguments):
    """Each launch after the first starts from other weights, and gets one safe point further."""
    for launch in itertools.count():
        with contextlib.suppress(SystemExit):
            return build(seed=launch and launch + 10).train(epochs, [StopAt(1)], **arguments), launch


def assert_exact(folder, caplog, stage, *, background=True, **config):
    expected = Job(None, stage, **config).train_without_a_run().outcome()
    job, stops = resumed_at_every_stop(lambda seed: Job(folder, stage, seed=seed, **config), background=background)
    assert stops >= 2 * BATCHES
    assert_same(job.outcome(), expected)
    assert not (warned := warnings_in(caplog)), warned
    return job


def warnings_in(caplog):
    ours = [record for record in caplog.records if record.name.startswith("trainhooks")]
    own = [record.getMessage() for record in ours if record.levelno >= logging.WARNING]
    return [
        message
        for messages in from_all(own)
        for message in messages
        if not message.startswith(("Stopped by", "Got SIGTERM"))
    ]
