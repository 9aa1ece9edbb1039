"""SeaweedFS on the cluster's head. Run as a module there, this waits for it and makes the bucket."""

import contextlib
import os
import shutil
import sys
import time

import botocore.session

from tests.cluster.slurm import ADDRESSES, PATH
from tests.remote.seaweed import BUCKET, KEY, SECRET, Server

PROGRAM = shutil.which("weed", path=PATH)


def obstacle():
    return None if PROGRAM else "SeaweedFS's `weed` is not on PATH (conda-forge has it, as seaweedfs)"


def start_store(cluster):
    """From now on, the cluster's commands are pointed at this store and at nothing else."""
    server = Server(PROGRAM, cluster.folder)
    endpoint = f"http://{ADDRESSES['head']}:{server.port}"
    cluster.environment |= {
        "AWS_ENDPOINT_URL": endpoint,
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    # Of a flag that is given twice, the last counts.
    cluster.start("seaweed", *server.command, f"-s3.ip.bind={ADDRESSES['head']}", "-dir=local")
    cluster.run(sys.executable, "-m", __name__)
    return f"s3://{BUCKET}"


if __name__ == "__main__":
    client = botocore.session.Session().create_client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
    while True:
        with contextlib.suppress(Exception):
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096))
            break
        time.sleep(0.1)
