import os
import secrets
import shutil

import fsspec.config
import pytest

from trainhooks.storage import retries


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0.01,) * len(retries.PAUSES))
    monkeypatch.setattr(retries, "_outages", {})


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    if (program := shutil.which("weed")) is None:
        pytest.skip("SeaweedFS's `weed` is not on PATH (conda-forge has it, as seaweedfs)")
    pytest.importorskip("s3fs")
    from tests.remote.seaweed import Server

    folder = tmp_path_factory.mktemp("seaweed")
    server = Server(program, folder)
    try:
        server.start()
        yield server
    finally:
        server.kill()
        shutil.rmtree(folder)


@pytest.fixture
def server(seaweed, monkeypatch):
    """The server, with this process and its children pointed at it and at nothing else."""
    from tests.remote.seaweed import KEY, SECRET

    for name in [
        name for name in os.environ if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy")
    ]:
        monkeypatch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": seaweed.endpoint,
        "FSSPEC_S3_ENDPOINT_URL": seaweed.endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": seaweed.endpoint})
    return seaweed


@pytest.fixture
def url(server):
    return f"s3://runs/{secrets.token_hex(4)}/run"


@pytest.fixture
def small_parts(monkeypatch):
    """The smallest parts that S3 takes."""
    monkeypatch.setattr("trainhooks.storage.s3._PART", 5 << 20)
    monkeypatch.setattr("trainhooks.storage.s3._COPY_PART", 5 << 20)


class Requests(list):
    """Each request as (method, key or prefix). ``fault`` sees it first, and may raise."""

    fault = None


@pytest.fixture
def requests(server, monkeypatch):
    import s3fs

    seen, original = Requests(), s3fs.S3FileSystem._call_s3

    async def call(self, method, *more, **arguments):
        seen.append(request := (method, arguments.get("Key", arguments.get("Prefix"))))
        if seen.fault is not None:
            seen.fault(*request)
        return await original(self, method, *more, **arguments)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", call)
    return seen
