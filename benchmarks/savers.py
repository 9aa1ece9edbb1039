"""Each way of saving, with equal durability: a save is done when its files and their folder are synced."""

import contextlib
import importlib.util
import logging
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import trainhooks as th
from benchmarks.measure import seconds
from trainhooks.storage.direct import allocate


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Saver:
    """``save`` returns when training could go on, and ``wait`` when the save is durable."""

    # Whether the copy goes on during the next step.
    overlaps = False

    def __init__(self, workload, folder):
        self.workload, self.folder, self.count = workload, folder, 0
        folder.mkdir(parents=True)

    def save(self):
        target = self.next_target()
        self.write(target)
        self.sync(target)

    def next_target(self):
        self.count += 1
        target = self.folder / str(self.count)
        target.mkdir()
        return target

    def sync(self, target):
        for path in (*target.rglob("*"), target, self.folder):
            sync(path)

    def step(self):
        """Train for a step, and return for how long a save held up the optimizer."""
        self.workload.step()
        return 0.0

    def wait(self):
        pass

    def clear(self):
        """Remove what was saved. This is never timed, for anyone."""
        for path in self.folder.iterdir():
            shutil.rmtree(path)

    def close(self):
        pass

    def trial(self):
        """The seconds for which one save holds up its caller."""
        stall = seconds(self.save) + (self.step() if self.overlaps else 0)
        self.wait()
        self.clear()
        os.sync()
        return stall


class Ours(Saver):
    def __init__(self, workload, folder, *, background, hooks=(), **options):
        super().__init__(workload, folder)
        self.stack = contextlib.ExitStack()
        arguments = {"model": workload.model, "optimizer": workload.optimizer, **options}
        self.run = self.stack.enter_context(th.Run(folder, hooks=hooks, background=background, **arguments))

    def save(self):
        self.run.step_end()
        self.run.save()

    def wait(self):
        self.run.wait()

    def clear(self):
        for checkpoint in th.list_checkpoints(self.folder)[:-1]:
            th.CheckpointProcessor().remove_checkpoints(checkpoint)

    def close(self):
        self.stack.close()


class Periodic(Ours):
    """A save by steps, as ``CheckpointHook`` asks for it."""

    overlaps = True

    def __init__(self, workload, folder, *, every=1, **options):
        self.moments = []
        # These two go around the run's own hook.
        hook = workload.optimizer.register_step_pre_hook(self.note)
        hooks = [th.CheckpointHook(every_steps=every, save_last=False)]
        super().__init__(workload, folder, background=True, hooks=hooks, **options)
        self.stack.callback(hook.remove)
        self.stack.callback(workload.optimizer.register_step_pre_hook(self.note).remove)

    def note(self, *_):
        self.moments.append(time.perf_counter())

    def save(self):
        self.run.step_end()

    def step(self):
        self.workload.step()
        return self.moments[-1] - self.moments[-2]


class WarmCopy(Saver):
    """One copy of the state, into memory that has been used before."""

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        # Not the state dict's tensors: they are aliases, and trainhooks defers nothing that has one.
        moments = (tensor for state in workload.optimizer.state.values() for tensor in state.values())
        self.pairs = [(tensor.detach().clone(), tensor) for tensor in (*workload.model.parameters(), *moments)]

    @torch.no_grad()
    def save(self):
        for buffer, tensor in self.pairs:
            buffer.copy_(tensor)


class RawWrite(Saver):
    """The disk's own speed: one block of memory, written again and again with direct I/O by three threads."""

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        self.block = allocate(8 << 20)
        self.block[:] = os.urandom(len(self.block))
        self.offsets = range(0, int(workload.gigabytes * 1e9), len(self.block))

    def write(self, target):
        descriptor = os.open(target / "raw", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda offset: os.pwrite(descriptor, self.block, offset), self.offsets))
        os.close(descriptor)


class TorchSave(Saver):
    def write(self, target):
        torch.save(self.workload.state(), target / "state.pth")


class Safetensors(Saver):
    def write(self, target):
        safetensors.torch.save_file(self.workload.tensors(), target / "state.safetensors")


class Dcp(Saver):
    def write(self, target):
        dcp.save(self.workload.state(), storage_writer=dcp.FileSystemWriter(target, thread_count=2), no_dist=True)


class DcpAsync(Saver):
    """With ``reuse``, one stager keeps its host buffers from save to save."""

    def __init__(self, workload, folder, *, reuse):
        super().__init__(workload, folder)
        self.pending, self.pool = None, ThreadPoolExecutor(1)
        options = StagingOptions(
            use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
        )
        self.stager = DefaultStager(options) if reuse else None

    def save(self):
        self.wait()
        target = self.next_target()
        response = dcp.async_save(self.workload.state(), checkpoint_id=target, async_stager=self.stager, no_dist=True)
        written = getattr(response, "upload_completion", response)
        self.pending = self.pool.submit(lambda: (written.result(), self.sync(target)))

    def wait(self):
        if self.pending is not None:
            self.pending.result()

    def close(self):
        self.pool.shutdown()
        if self.stager is not None:
            self.stager.close()


class TorchCheckpointing(Saver):
    """A thread copies into shared memory, and another process writes."""

    overlaps = True

    def __init__(self, workload, folder):
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        super().__init__(workload, folder)
        # With its direct I/O, version 0.1.1 fails on ext4 with EINVAL.
        config = CheckpointManager.Config(storage_config=LocalFileSystemStorageConfig(use_direct_io=False))
        self.manager, self.pending, self.pool = config.build(), None, ThreadPoolExecutor(1)

    def save(self):
        self.wait()
        self.count += 1
        target = self.folder / str(self.count)
        written = self.manager.save(str(target), self.workload.state())
        self.pending = self.pool.submit(lambda: (written.result(), self.sync(target)))

    def step(self):
        with contextlib.ExitStack() as stack:
            waits = []

            def guard():
                waits.append(seconds(lambda: stack.enter_context(self.manager.lock())))
                return contextlib.nullcontext()

            self.workload.step(guard)
        return waits[0]

    def wait(self):
        if self.pending is not None:
            self.pending.result()

    def close(self):
        self.pool.shutdown()
        self.manager.close()


class Accelerate(Saver):
    def __init__(self, workload, folder):
        from accelerate import Accelerator

        super().__init__(workload, folder)
        self.accelerator = Accelerator(cpu=True)
        self.accelerator.prepare(workload.model, workload.optimizer)

    def write(self, target):
        self.accelerator.save_state(str(target))


class Lightning(Saver):
    def __init__(self, workload, folder):
        import lightning

        super().__init__(workload, folder)
        for name in ("lightning.pytorch", "lightning.fabric", "lightning_utilities"):
            logging.getLogger(name).setLevel(logging.ERROR)
        module = lightning.LightningModule()
        module.model = workload.model
        self.trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
        self.trainer.strategy.connect(module)
        self.trainer.strategy.optimizers = [workload.optimizer]

    def write(self, target):
        self.trainer.save_checkpoint(target / "last.ckpt", weights_only=False)


BACKGROUND_PEERS = {
    "DCP async_save, reused stager": lambda *at: DcpAsync(*at, reuse=True),
    "DCP async_save, default": lambda *at: DcpAsync(*at, reuse=False),
    **({"torch_checkpointing": TorchCheckpointing} if importlib.util.find_spec("torch_checkpointing") else {}),
}
FOREGROUND = {
    "trainhooks, foreground": lambda *at: Ours(*at, background=False),
    "torch.save": TorchSave,
    "safetensors": Safetensors,
    "DCP save": Dcp,
    "Accelerate save_state": Accelerate,
    "Lightning save_checkpoint": Lightning,
}


@contextlib.contextmanager
def opened(makers, workload, folder):
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield {
            name: stack.enter_context(contextlib.closing(make(workload, folder / str(index))))
            for index, (name, make) in enumerate(makers.items())
        }
