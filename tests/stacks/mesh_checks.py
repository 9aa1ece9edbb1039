"""What each rank does in the tests of pipelines and meshes."""

import os
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

import trainhooks as th
from tests.ranks.jobs import Sharded, from_all, whole
from tests.stacks.mesh_jobs import CPU, Fsdp1, Pipeline, Warnings, mesh
from tests.training import StopAt, StopEverywhere, assert_same
from trainhooks.layouts import sharded
from trainhooks.tensors import identity


def in_pieces(make, folder, processor):
    """Stop at the end of each step and epoch, and compare with a run that has no checkpoints."""
    expected = make(folder / "straight").train(1, []).everything
    stops, warnings = 0, Warnings()
    while (job := make(folder / "run").train(1, [StopEverywhere()], processor=processor())).exit_code:
        stops += 1
    assert stops >= 3
    assert_same(job.everything, expected)
    return job, warnings


def exact_and_whole(make, folder, processor):
    job, warnings = in_pieces(make, folder, processor)
    assert not warnings.messages, set(warnings.messages)
    for source in ("output", "."):
        job.plain().load_state_dict(weights := th.load_weights(folder / "run" / source))
        assert_same(dict(weights), job.weights)
    # What the audit stores beside a rank's state would be a second copy of its share.
    for path in (folder / "run").glob("*.ranks/*.pth"):
        stored = torch.load(path)["audit"]["stored"]
        assert not stored, stored


def exact_and_told(make, folder, processor):
    job, warnings = in_pieces(make, folder, processor)
    told = [message for message in warnings.messages if "should hold replicas" not in message]
    assert all("they make no one model" in message for message in told), set(told)
    assert bool(told) == (dist.get_rank() == 0)
    stored = th.load_weights(folder / "run" / "output")
    for name, value in whole(dict(job.parts[0].named_parameters())).items():
        # Its placements call it a replica, so the output has one rank's.
        assert name == "down.bias" or any(torch.equal(value, stored[key]) for key in stored if key.endswith(name))


def killed_in_the_third_save(make, folder):
    write_file = sharded.write_file

    def dying(snapshot, prefix, suffix, role, produce, rank=None):
        def die(file):
            file.write(b"half a part")
            os.kill(os.getpid(), signal.SIGKILL)

        return write_file(snapshot, prefix, suffix, role, die if snapshot.trainer.progress.step == 3 else produce, rank)

    if dist.get_rank() == dist.get_world_size() - 1:
        sharded.write_file = dying
    job = make(folder)
    with job.open([th.CheckpointHook(None, every_steps=1, keep_last=5)], processor=th.ShardedProcessor()) as run:
        job.run = run
        for _ in run.epochs(2):
            for x, y in run.batches(job.loader):
                job.step(x, y)
                run.step_end()
                run.wait()


def exact_from(make, folder, name):
    job = make(folder / "run").train(2, processor=th.ShardedProcessor())
    assert job.run.resumed_from == str(folder / "run" / name)
    assert_same(job.everything, make(folder / "straight").train(2, []).everything)


def save(make, folder):
    job = make(folder / "run").train(1, processor=th.ShardedProcessor())
    expected = [job.weights, job.moments]
    if dist.get_rank() == 0:
        torch.save(expected, folder / "expected.pt")


def resharded(makers, folder):
    weights, moments = torch.load(folder / "expected.pt")
    for number, make in enumerate(makers):
        source = th.LoadCheckpointHook(resume_from=folder / "run")
        job = make(folder / f"{dist.get_world_size()}_{number}", seed=1)
        with job.open([source], processor=th.ShardedProcessor()):
            assert_same(job.weights, weights)
            assert_same(by_name(job.moments, job), by_name(moments, job))
        assert job.train(2, [source], processor=th.ShardedProcessor()).run.progress.step == 6


def by_name(moments, job):
    names = [name for name, _ in job.plain().named_parameters()]
    return {key if isinstance(key, str) else names[key]: value for key, value in moments["state"].items()}


def refused(make, folder, words):
    with pytest.raises(th.MismatchError, match=words):
        make(folder).train(2, processor=th.ShardedProcessor())


def weights_alone(make, folder):
    for number, source in enumerate(("run", "run/output")):
        job = make(folder / f"new_{number}", seed=1)
        with job.open([th.LoadCheckpointHook(resume_from=folder / source, load_all_state=False)]):
            assert_same(job.weights, torch.load(folder / "expected.pt")[0])


def flat_gradients_are_refused(folder):
    Fsdp1(folder / "pending", every=2).train(1, [StopAt(1)], processor=th.ShardedProcessor())
    job = Fsdp1(folder / "unreduced", every=2)
    with job.open() as run:
        with job.model.no_sync():
            job.model(torch.ones(2, 4)).sum().backward()
        with pytest.raises(th.UsageError, match="has not reduced"):
            run.step_end()
        job.optimizer.zero_grad()


def output_from_is_refused(folder):
    job = Pipeline(folder)
    with pytest.raises(th.UsageError, match="output_from needs ranks that hold one model"):
        job.train(1, components={"ema": job.parts[0]}, processor=th.ShardedProcessor(output_from="ema"))


def offloaded(folder):
    """As under NCCL, a collective on a shard that has not been sent to the mesh's device is an error."""
    sent, on_mesh, redistribute = [], identity.on_mesh, DTensor.redistribute

    def send(tensor):
        sent.append(on_mesh(tensor))
        return sent[-1]

    def checked(tensor, *arguments, **keywords):
        assert any(tensor is other for other in sent), "a collective on an offloaded shard"
        return redistribute(tensor, *arguments, **keywords)

    def offload(model):
        policy = fsdp.CPUOffloadPolicy(pin_memory=False)
        return fsdp.fully_shard(model, mesh=mesh(dp=2), offload_policy=policy)

    def train(name, processor, *hooks):
        job = Sharded(folder / name, wrap=offload, frozen=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(DTensor, "redistribute", checked)
            for module in [module for module in sys.modules.values() if vars(module).get("on_mesh") is on_mesh]:
                patch.setattr(module, "on_mesh", send)
            return job.train(1, hooks or None, processor=processor("backbone.*"))

    expected = train("straight", th.CheckpointProcessor).everything
    for processor in (th.CheckpointProcessor, th.ShardedProcessor):
        train(processor.__name__, processor, StopAt(2))
        job = train(processor.__name__, processor)
        assert_same(job.everything, expected)
        assert_same(dict(th.load_weights(folder / processor.__name__ / "output")), from_all(job.weights)[0])
    assert sent


def through_accelerate(folder):
    import accelerate

    from trainhooks.integrations.accelerate import AcceleratorState

    class Accelerated(Fsdp1):
        def __init__(self, directory):
            super().__init__(directory)
            self.optimizer, self.scheduler = self.accelerator.prepare(self.optimizer, self.scheduler)

        def spread(self, model):
            self.every, self.accelerator = 1, accelerate.Accelerator(cpu=True)
            # Accelerate chooses FSDP only where it finds a GPU. Told to, it wraps the model on a CPU all the same.
            accelerate.PartialState().device = self.accelerator.state.device = CPU
            self.accelerator.state.distributed_type = accelerate.DistributedType.FSDP
            self.accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=1, sync_module_states=False, cpu_ram_efficient_loading=False
            )
            model = self.accelerator.prepare(model)
            assert isinstance(model, fsdp.FullyShardedDataParallel)
            return model

        def open(self, hooks, **arguments):
            return super().open(hooks, components={"accelerator": AcceleratorState(self.accelerator)}, **arguments)

    os.environ.update(MASTER_ADDR="127.0.0.1")
    exact_and_whole(Accelerated, folder, th.ShardedProcessor)


def through_lightning(folder):
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import FSDPStrategy

    from tests.ranks.jobs import Tied
    from tests.training import Augmented, seed_everything
    from trainhooks.integrations.lightning import TrainhooksCallback

    class OnCpu(FSDPStrategy):
        """Lightning refuses its own class without a GPU, and names the device by a number."""

        def _setup_model(self, model):
            return fsdp.FullyShardedDataParallel(model, device_id=CPU, **self.kwargs)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Tied()

        def training_step(self, batch):
            return nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.05)

    def fit(name, hooks):
        seed_everything(0)
        callback = TrainhooksCallback(folder / name, hooks=hooks, processor=th.ShardedProcessor())
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        strategy = OnCpu(cluster_environment=TorchElasticEnvironment())
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, callbacks=[callback], **quiet
        )
        try:
            trainer.fit(Module(), torch.utils.data.DataLoader(Augmented(24), batch_size=4, shuffle=True))
        except SystemExit:
            return None
        return [dict(trainer.strategy.model.state_dict()), trainer.optimizers[0].state_dict()]

    os.environ.update(MASTER_ADDR="127.0.0.1", GROUP_RANK="0")
    warnings, expected, stops = Warnings(), fit("straight", [th.CheckpointHook()]), 0
    while (result := fit("run", [StopEverywhere()])) is None:
        stops += 1
    assert stops >= 3
    assert_same(result, expected)
    assert not warnings.messages, set(warnings.messages)
    assert_same(dict(th.load_weights(folder / "run" / "output")), from_all(result[0])[0])
