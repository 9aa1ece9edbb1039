"""The shared tiny job as a pipeline, on a mesh of two dimensions, and under FSDP1."""

import functools
import logging
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import trainhooks as th
from tests.ranks.jobs import Tied, from_all, whole
from tests.training import Augmented, Job, seed_everything

CPU = torch.device("cpu")


@functools.cache
def mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


class Warnings(logging.Handler):
    """What the library warns of from now on, but for the stops themselves."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []
        logging.getLogger("trainhooks").addHandler(self)

    def emit(self, record):
        if not record.getMessage().startswith(("Stopped by", "Got SIG")):
            self.messages.append(record.getMessage())


class Spread(Job):
    """3 batches an epoch, the same on every rank. ``plain`` builds the model as one process would hold it."""

    def __init__(self, directory, seed=0, **options):
        seed_everything(seed)
        self.directory = directory
        self.model = self.spread(self.plain(), **options)
        self.optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in self.parts], lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.loader = th.ResumableLoader(Augmented(48), batch_size=16, shuffle=True, seed=0, shard=False)
        seed_everything(seed + 1 + dist.get_rank())

    @property
    def parts(self):
        return self.model if isinstance(self.model, list) else [self.model]

    @property
    def weights(self):
        """Of the whole model, with the buffers of the lowest rank that has them."""
        own = whole({name: value for part in self.parts for name, value in part.state_dict().items()})
        return {name: value for part in reversed(from_all(own)) for name, value in part.items()}

    @property
    def moments(self):
        return whole(self.optimizer.state_dict())

    @property
    def everything(self):
        own = [[dict(part.state_dict()) for part in self.parts], self.optimizer.state_dict()]
        return [whole(own), self.scheduler.state_dict(), torch.get_rng_state()]


class Pipeline(Spread):
    """Two ranks in a row, each with ``each`` stages. On four ranks, FSDP2 shards each stage over two."""

    @staticmethod
    def plain():
        blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2)) for _ in range(4)]
        return nn.Sequential(OrderedDict(layers=nn.Sequential(*blocks), head=nn.Linear(4, 2)))

    def spread(self, model, each=1, same_names=False, every=1):
        self.every = every
        self.mesh = mesh(pp=2, dp=dist.get_world_size() // 2)
        self.stages, count = [], 2 * each
        for index in range(self.mesh["pp"].get_local_rank(), count, 2):
            layers = model.layers[index * 4 // count : (index + 1) * 4 // count]
            part = nn.Sequential(*layers) if same_names else nn.Sequential(OrderedDict(layers=layers))
            if index == count - 1 and not same_names:
                part.head = model.head
            if self.mesh["dp"].size() > 1:
                fsdp.fully_shard(part, mesh=self.mesh["dp"])
            self.stages.append(PipelineStage(part, index, count, CPU, group=self.mesh["pp"].get_group()))
        kind, stages = (Schedule1F1B, self.stages[0]) if each == 1 else (ScheduleInterleaved1F1B, self.stages)
        self.schedule = kind(stages, 2, loss_fn=lambda output, y: nn.functional.mse_loss(output[:, :2], y))
        return [stage.submod for stage in self.stages]

    def step(self, x, y):
        x, y = (value.chunk(self.mesh["dp"].size())[self.mesh["dp"].get_local_rank()] for value in (x, y))
        self.schedule.step(*[x] * self.stages[0].is_first, target=y if self.stages[-1].is_last else None)
        if (self.run.progress.step + 1) % self.every == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()


class Mesh(Spread):
    """Tensor parallelism within FSDP2. The norm and the head are sharded over one dimension of the mesh only."""

    @staticmethod
    def plain():
        layers = {"up": nn.Linear(4, 8), "act": nn.Tanh(), "down": nn.Linear(8, 5), "norm": nn.LayerNorm(5)}
        return nn.Sequential(OrderedDict(**layers, drop=nn.Identity(), head=nn.Linear(5, 2)))

    def spread(self, model, tp=2, dropout=False):
        self.mesh = mesh(dp=dist.get_world_size() // tp, tp=tp)
        if dropout:
            # Each rank draws its own, so that the layers which tensor parallelism takes for replicas come to differ.
            model.drop = nn.Dropout(0.3)
        if tp > 1:
            parallelize_module(model, self.mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        return fsdp.fully_shard(model, mesh=self.mesh["dp"])

    def step(self, x, y):
        super().step(*(value.chunk(self.mesh["dp"].size())[self.mesh["dp"].get_local_rank()] for value in (x, y)))


class Fsdp2(Spread):
    plain = Tied

    def spread(self, model):
        return fsdp.fully_shard(model, mesh=mesh(dp=dist.get_world_size()))

    def step(self, x, y):
        super().step(*(value.chunk(dist.get_world_size())[dist.get_rank()] for value in (x, y)))


class Fsdp1(Fsdp2):
    """The optimizer steps after ``every`` batches."""

    def spread(self, model, every=1, hybrid=False, bf16=False, strategy=None, **options):
        self.every = every
        if hybrid:
            options |= {
                "device_mesh": mesh(copies=2, shards=2),
                "sharding_strategy": fsdp.ShardingStrategy.HYBRID_SHARD,
            }
        if strategy:
            options["sharding_strategy"] = fsdp.ShardingStrategy[strategy]
        if bf16:
            options["mixed_precision"] = fsdp.MixedPrecision(param_dtype=torch.bfloat16)
        policy = ModuleWrapPolicy([nn.Sequential])
        return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=CPU, **options)

    def step(self, x, y):
        x, y = (value.chunk(dist.get_world_size())[dist.get_rank()] for value in (x, y))
        nn.functional.mse_loss(self.model(x).float(), y).backward()
        if (self.run.progress.step + 1) % self.every == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
            # A validation leaves the root's parameters gathered.
            with torch.no_grad():
                self.model(x)

    @property
    def moments(self):
        kind, config = fsdp.FullyShardedDataParallel, fsdp.FullOptimStateDictConfig(offload_to_cpu=False)
        with kind.state_dict_type(self.model, fsdp.StateDictType.FULL_STATE_DICT, optim_state_dict_config=config):
            return kind.optim_state_dict(self.model, self.optimizer)
