"""Two ranks save shards into the bucket, and lose the lease as the second rank begins to upload its own."""

import sys

import torch
import torch.distributed as dist

import trainhooks as th
from trainhooks.storage.lease import LEASE_NAME
from trainhooks.storage.lock import TakenOverError
from trainhooks.storage.s3_client import Client


def send(self, method, send=Client.send, **arguments):
    if method == "create_multipart_upload" and dist.get_rank() == 1:
        send(self, "put_object", **self.address(f"{sys.argv[1]}/{LEASE_NAME}"), Body=b"a successor's")
    return send(self, method, **arguments)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    Client.send = send
    hooks = [th.CheckpointHook(max_failed_saves=5)]
    try:
        with th.Run(sys.argv[1], model=torch.nn.Linear(2, 2), processor=th.ShardedProcessor(), hooks=hooks) as run:
            run.epoch_end()
    except TakenOverError:
        print(f"rank {dist.get_rank()} was taken over", flush=True)
    dist.destroy_process_group()
