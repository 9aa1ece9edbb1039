"""Train into the bucket with a model of several parts, and be killed after a part of the second save is uploaded."""

import os
import signal
import sys

import torch

import trainhooks as th
from tests.training import Job
from trainhooks.storage import s3, s3_client


def train(directory, processor):
    job = Job(directory)
    job.model.register_buffer("ballast", torch.arange(3 << 20, dtype=torch.float32))
    return job.train(2, processor=getattr(th, processor)())


if __name__ == "__main__":
    s3._PART = 5 << 20
    original = s3_client.Client.send

    def request(self, method, **arguments):
        answer = original(self, method, **arguments)
        if method == "upload_part" and "epoch_2" in arguments["Key"] and len(arguments["Body"]) == s3._PART:
            os.kill(os.getpid(), signal.SIGKILL)
        return answer

    s3_client.Client.send = request
    train(*sys.argv[1:])
