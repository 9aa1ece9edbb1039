"""What a sharded checkpoint costs each rank as there are more of them, and the leader of a thousand."""

import ctypes
import io
import multiprocessing
import os
import pickle
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import trainhooks as th
from benchmarks.measure import Row, interleaved
from benchmarks.memory import resident
from benchmarks.workload import Workload
from trainhooks import storage
from trainhooks.folder import commit
from trainhooks.formats import manifest as manifests
from trainhooks.layouts import chunks
from trainhooks.layouts.sharded import METADATA, TORCH_METADATA

WIDTH = 1024
# One block of a language model with 7 billion parameters, which has 32 of them.
BLOCK = [*[(4096, 4096)] * 4, (11008, 4096), (11008, 4096), (4096, 11008), (4096,), (4096,)]


def processor_time(action):
    start = time.process_time()
    action()
    return time.process_time() - start


def cost(action, kept=0):
    """This process's peak of new memory, less the bytes that are ``kept``, and its processor time."""
    if dist.is_initialized():
        dist.barrier()
    # What the allocator has kept would hide what the action takes.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, spent = resident("VmRSS"), processor_time(action)
    return resident("VmHWM") - before - kept, spent


def sharded_workload(gigabytes, *, stepped):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    layers = max(round(gigabytes * 1e9 / (12 * WIDTH**2)), 1)
    model = nn.Sequential(*(fully_shard(nn.Linear(WIDTH, WIDTH), mesh=mesh) for _ in range(layers)))
    return Workload.around(fully_shard(model, mesh=mesh), stepped)


def one_rank(rank, count, folder, gigabytes, rounds):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module=r"torch\.distributed")
    dist.init_process_group("gloo", init_method=(folder.absolute() / "meeting").as_uri(), rank=rank, world_size=count)
    costs = {}

    def new_run(name, workload, **options):
        objects = {"model": workload.model, "optimizer": workload.optimizer, "processor": th.ShardedProcessor()}
        return th.Run(folder / name, hooks=[th.CheckpointHook(keep_last=1)], **objects, **options)

    def save(run):
        run.step_end()
        run.save()
        run.wait()

    workload = sharded_workload(gigabytes, stepped=True)
    run = new_run("foreground", workload, background=False).__enter__()
    costs["first save"] = cost(lambda: save(run))
    later = [cost(lambda: save(run)) for _ in range(rounds)]
    costs["foreground save"] = max(peak for peak, _ in later), sorted(spent for _, spent in later)[rounds // 2]
    costs["output/"] = cost(lambda: run.__exit__(None, None, None))
    run = new_run("background", workload)
    # The copy's memory is set aside as the run opens.
    costs["background save"] = cost(lambda: save(run.__enter__()))
    run.__exit__(None, None, None)
    fresh = sharded_workload(gigabytes, stepped=False)
    run = new_run("foreground", fresh, background=False)
    # The optimizer's moments are live state, and not extra.
    costs["resume"] = cost(run.__enter__, 2 * sum(value.to_local().nbytes for value in fresh.model.parameters()))
    run.__exit__(None, None, None)
    dist.destroy_process_group()
    return costs, workload.gigabytes * 1e9 / count


def ranks(options, counts=(2, 4, 8)):
    """FSDP2 with ShardedProcessor: the highest peak of extra memory on any rank, and processor time"""
    context, rows = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload([__name__, "torch._dynamo", "torch.distributed.fsdp", "trainhooks.formats.dcp"])
    for count in counts:
        (folder := options.folder / str(count)).mkdir(parents=True)
        jobs = [(rank, count, folder, options.gigabytes / 3, options.rounds) for rank in range(count)]
        with context.Pool(count) as pool:
            costs, (share, *_) = zip(*pool.starmap(one_rank, jobs, chunksize=1), strict=True)
        rows.append(Row(f"{count} ranks, one's share of the state", share / 1e6, "MB"))
        for case in ("foreground save", "background save", "resume", "output/"):
            rows.append(Row(f"{count} ranks, {case}", max(own[case][0] for own in costs) / 1e6, "MB"))
        for case in ("first save", "foreground save"):
            leader, *others = (own[case][1] for own in costs)
            rows.append(Row(f"{count} ranks, {case}, the leader", leader, "s"))
            rows.append(Row(f"{count} ranks, {case}, another rank", sum(others) / len(others), "s"))
    return rows


def held_by(rank, count, shapes):
    """A rank's chunks, as FSDP2 cuts them."""
    held = []
    for number, (rows, *rest) in enumerate(shapes):
        size = -(-rows // count)
        start = min(rank * size, rows)
        offsets, sizes = (start, *[0] * len(rest)), (min(size, rows - start), *rest)
        held.append(chunks.Chunk(f"layers.{number}.weight", offsets, sizes, (rows, *rest), torch.float32))
    return held


def our_planning(count, shapes):
    """The seconds that the leader takes over what the ranks send it at a launch's first save, and the metadata."""
    held = [held_by(rank, count, shapes) for rank in range(count)]
    offers = [pickle.dumps(own) for own in held]
    places = [pickle.dumps([(chunk, 1 << 30, 1 << 20) for chunk in own if all(chunk.sizes)]) for own in held]
    del held
    start = time.process_time()
    chunks.assign(list(map(pickle.loads, offers)))
    files = [(f"__{rank}_0.distcp", pickle.loads(own)) for rank, own in enumerate(places)]
    metadata = chunks.pickled_metadata([], files)
    return time.process_time() - start, metadata


def torchs_planning(count, shapes):
    """As ``torch.distributed.checkpoint.save`` has its coordinator do at each save, less the places in the files."""
    from torch.distributed.checkpoint import default_planner, metadata, planner

    def item(chunk):
        extent = metadata.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes))
        data = planner.TensorWriteData(extent, metadata.TensorProperties(chunk.dtype), torch.Size(chunk.whole))
        index = metadata.MetadataIndex(chunk.key, chunk.offsets)
        return planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)

    plans = [planner.SavePlan(list(map(item, held_by(rank, count, shapes)))) for rank in range(count)]
    sent, theirs = list(map(pickle.dumps, plans)), default_planner.DefaultSavePlanner(flatten_state_dict=False)
    return processor_time(lambda: pickle.dumps(theirs.create_global_plan(list(map(pickle.loads, sent)))))


def manifest_of(count):
    """Each rank has a part of the model, a part of the trainer state, and a file of its own."""
    digest = storage.Digest(1 << 30, "0" * 32)
    folders = {manifests.MODEL: ".distcp", manifests.TRAINER_STATE: "_trainer_state.distcp"}
    files = [manifests.StoredFile(role, f"{folder}/{METADATA}", digest) for role, folder in folders.items()]
    files += [manifests.StoredFile(manifests.COPY, f"{folder}/{TORCH_METADATA}", digest) for folder in folders.values()]
    for rank in range(count):
        files += [manifests.StoredFile(role, f"{at}/__{rank}_0.distcp", digest, rank) for role, at in folders.items()]
        files.append(manifests.StoredFile(manifests.RANK, f"_trainer_state.ranks/{rank}.pth", digest, rank))
    return manifests.Manifest(world_size=count, files=tuple(files))


def committing(manifest, prefix):
    """The seconds of the leader's own part in a commit, and of removing that checkpoint."""
    others = []

    def write_files(target):
        others.append(processor_time(lambda: [Path(target + file.suffix).touch() for file in manifest.files]))
        return manifest

    start = time.process_time()
    record = commit.commit(prefix, [file.suffix for file in manifest.files], write_files)
    return time.process_time() - start - others[0], processor_time(lambda: commit.remove(record))


def thousand(options, count=1024, blocks=32):
    """The leader of 1,024 simulated ranks: sizes, and processor time"""
    from trainhooks.formats.dcp import read_metadata

    manifest, prefix = manifest_of(count), str(options.folder / "iter_1")
    encoded = manifests.encode(manifest)
    trials = {
        "encode the manifest": lambda: processor_time(lambda: manifests.encode(manifest)),
        "read the manifest": lambda: processor_time(lambda: manifests.decode(encoded, "the manifest")),
        "commit, with the manifest and the syncs": lambda: committing(manifest, prefix)[0],
        "prune one checkpoint": lambda: committing(manifest, prefix)[1],
    }
    rows = [Row(f"the manifest of {len(manifest.files):,} files", len(encoded) / 1e6, "MB", manifests.MAX_BYTES / 1e6)]
    rows += [Row(name, spent, "s") for name, spent in interleaved(trials, options.rounds).items()]
    spent, metadata = our_planning(count, BLOCK * blocks)
    peak, reading = cost(lambda: read_metadata(io.BytesIO(metadata), METADATA))
    return [
        *rows,
        Row(f"plan {len(BLOCK) * blocks} tensors, once in a launch", spent, "s"),
        Row("their metadata", len(metadata) / 1e6, "MB"),
        Row("read it, on each rank", reading, "s"),
        Row("read it, at the peak", peak / 1e6, "MB"),
        Row("plan one block / torch's planner", our_planning(count, BLOCK)[0] / torchs_planning(count, BLOCK), "x"),
    ]
