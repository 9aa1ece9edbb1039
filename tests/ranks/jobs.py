"""The shared tiny job, replicated with DDP or sharded with FSDP2."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

import trainhooks as th
from tests.training import Augmented, Job, seed_everything
from trainhooks.tensors.names import unwrap

_meshes = {}


class Tied(nn.Module):
    """Its shards are uneven, and some are empty."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5))
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)
        self.second.weight = self.first.weight
        self.dropout = nn.Dropout(0.3)
        self.narrow, self.head = nn.Linear(5, 1), nn.Linear(5, 2)

    def forward(self, x):
        x = self.second(self.dropout(self.first(self.backbone(x)).tanh()))
        return self.head(x) + self.narrow(x)


class Average:
    """An exponential moving average, sharded as its model is."""

    def __init__(self, model):
        self.model = unwrap(model)
        self.values = {name: value.detach().clone() for name, value in self.model.named_parameters()}

    def update(self):
        for name, value in self.model.named_parameters():
            self.values[name].lerp_(value.detach(), 0.25)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


class Seen(list):
    """What one rank has seen."""

    def state_dict(self):
        return {"items": list(self)}

    def load_state_dict(self, state):
        self[:] = state["items"]


def mesh():
    if not _meshes:
        _meshes["all"] = init_device_mesh("cpu", (dist.get_world_size(),))
    return _meshes["all"]


def shard(model):
    fully_shard(model.backbone, mesh=mesh())
    return fully_shard(model, mesh=mesh())


def whole(tree):
    """A copy with every sharded tensor gathered."""
    return tree_map_only(
        torch.Tensor, lambda value: (value.full_tensor() if isinstance(value, DTensor) else value).clone(), tree
    )


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Replicated(Job):
    """Each rank has a random state of its own, and 3 batches an epoch. The optimizer steps after ``every`` of them."""

    wrap = staticmethod(DistributedDataParallel)
    processor = th.CheckpointProcessor

    def __init__(self, directory, *, seed=0, wrap=None, every=1, frozen=False, model=Tied):
        seed_everything(seed)
        self.directory, self.every = directory, every
        model = model()
        if frozen:
            model.backbone.requires_grad_(False).eval()
        self.model = (wrap or self.wrap)(model)
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.average, self.seen = Average(self.model), Seen()
        self.loader = th.ResumableLoader(Augmented(12 * dist.get_world_size()), batch_size=4, shuffle=True, seed=0)
        seed_everything(seed + 1 + dist.get_rank())

    def open(self, hooks=None, **arguments):
        objects = {"components": {"average": self.average}, "per_rank_components": {"seen": self.seen}}
        self.run = super().open(hooks, **{"processor": self.processor(), **objects, **arguments})
        return self.run

    @property
    def state(self):
        return th.TrainingState(self.model, self.optimizer, self.scheduler, components={"average": self.average})

    def step(self, x=None, y=None):
        if x is None:
            x, y = torch.randn(4, 4), torch.randn(4, 2)
        self.seen.append(y.sum().item())
        due = len(self.seen) % self.every == 0
        if due or not hasattr(self.model, "no_sync"):
            nn.functional.mse_loss(self.model(x), y).backward()
        else:
            with self.model.no_sync():
                nn.functional.mse_loss(self.model(x), y).backward()
        if due:
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.average.update()

    @property
    def weights(self):
        return whole(dict(unwrap(self.model).state_dict()))

    @property
    def shared(self):
        """What is the same on every rank, and on any number of them."""
        unwrap(self.model).state_dict()
        parameters = dict(unwrap(self.model).named_parameters())
        return whole([parameters, self.optimizer.state_dict(), self.scheduler.state_dict(), self.average.values])

    @property
    def everything(self):
        return [self.shared, self.weights, list(self.seen), torch.get_rng_state()]


class Sharded(Replicated):
    wrap = staticmethod(shard)
    processor = th.ShardedProcessor


class Gathered(Sharded):
    processor = th.CheckpointProcessor


def bare(model):
    return model
