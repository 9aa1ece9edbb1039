"""Real gloo ranks that start in a moment, because they fork from a server that has done the imports."""

import faulthandler
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

HANG_SECONDS = 300

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.stacks.mesh_jobs", "torch._dynamo", "torch.distributed.checkpoint"])


def launch(count, function, *arguments):
    """Call ``function`` on each rank. Returns the ranks' exit codes, and the traceback of the first that raised."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [_context.Process(target=_rank, args=(n, count, folder, function, arguments)) for n in range(count)]
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join()
        finally:
            for rank in filter(lambda rank: rank.is_alive(), ranks):
                rank.kill()
        # The others' follow from it.
        first = min(Path(folder).glob("*.error"), key=lambda path: path.stat().st_mtime_ns, default=None)
        return [rank.exitcode for rank in ranks], f"Rank {first.stem}: {first.read_text()}" if first else ""


def on_ranks(count, function, *arguments):
    codes, errors = launch(count, function, *arguments)
    if any(codes):
        raise AssertionError(f"The ranks ended with {codes}.\n{errors}")


def _rank(rank, count, folder, function, arguments):
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    os.environ.update({name: str(number) for name, number in numbers.items()}, GLOO_SOCKET_IFNAME="lo")
    timeout = timedelta(seconds=HANG_SECONDS)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, count, rank)
    try:
        function(*arguments)
        dist.barrier()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc(limit=-8))
        os._exit(1)
    os._exit(0)
