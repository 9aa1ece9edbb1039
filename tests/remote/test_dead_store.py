"""A store that has stopped answering costs one round of retries, and a cancelled write waits for nothing."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec.config
import pytest

import trainhooks as th
from tests.remote.proxy import Proxy
from trainhooks import storage
from trainhooks.folder import commit
from trainhooks.storage import retries, s3_client
from trainhooks.storage.digest import WriteCancelledError

MB = 1 << 20
# Far below the timeouts and pauses that these tests would otherwise sit through.
PROMPT = 10


@pytest.fixture
def proxy(server, monkeypatch):
    with contextlib.closing(Proxy(server.port)) as proxy:
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": proxy.endpoint})
        yield proxy


def set_silence(monkeypatch, url, seconds):
    """A client that has connected keeps its own timeout, so it is ours that ends each attempt."""
    monkeypatch.setitem(storage.files.backend_for(url)._fs.config_kwargs, "read_timeout", seconds)


def be_impatient(monkeypatch, url):
    """The real limits, at a twentieth."""
    storage.kind(url)
    set_silence(monkeypatch, url, 1)
    monkeypatch.setattr(retries, "WINDOW", 1)
    monkeypatch.setattr(retries, "_SLOW_SECONDS", 0.05)
    monkeypatch.setattr(s3_client, "_BRIEF_SECONDS", 0.15)


def test_the_limits_add_up_to_a_minute():
    assert s3_client.SILENCE_SECONDS + retries.WINDOW + s3_client.SILENCE_SECONDS <= 60


def test_a_save_into_a_black_hole_and_its_cleanup_cost_one_round_of_retries(url, proxy, requests, monkeypatch):
    def write_files(prefix):
        be_impatient(monkeypatch, url)
        proxy.allowance = 0
        requests.clear()
        storage.write_bytes(f"{prefix}.0", b"x")

    with storage.locked(url):
        with pytest.raises(th.StorageError, match=r"saved\.0: the store was silent"):
            commit.commit(f"{url}/saved", [".0", ".1"], write_files)
        for number in range(100):
            with pytest.raises(th.StorageError):
                storage.remove(f"{url}/{number}")
    assert len(requests) == 3

    proxy.allowance = float("inf")
    retries._outages["runs"].rest_until = 0
    monkeypatch.setattr(s3_client, "_BRIEF_SECONDS", PROMPT)
    set_silence(monkeypatch, url, PROMPT)
    assert commit.settle(f"{url}/saved") is None
    assert not retries.is_down("runs")


@pytest.mark.usefixtures("small_parts")
def test_parts_that_stall_fail_together_and_the_upload_is_aborted(url, server, proxy, requests, monkeypatch):
    be_impatient(monkeypatch, url)
    proxy.allowance = MB
    with pytest.raises(th.StorageError, match="silent"):
        storage.write_bytes(f"{url}/file", bytes(100 * MB))

    assert [method for method, _ in requests].count("upload_part") <= 3 * 3
    assert server.keys(url) == []


def test_a_part_that_is_slow_but_moves_is_not_cut_off(url, server, proxy, caplog, monkeypatch):
    storage.write_bytes(f"{url}/file", bytes(MB))
    set_silence(monkeypatch, url, 3)
    # 480 pieces, so nearly 4 s at least.
    proxy.pause, data = 0.008, os.urandom(30 * MB)
    storage.write_bytes(f"{url}/file", data)

    assert server.get(f"{url}/file") == data
    assert "trying again" not in caplog.text


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize(("size", "allowance"), [(2 * MB, MB), (30 * MB, MB), (30 * MB, 0)])
def test_a_stalled_write_ends_when_it_is_cancelled(url, server, proxy, size, allowance):
    cancelled = threading.Event()
    with storage.locked(url), ThreadPoolExecutor(1) as pool:
        proxy.allowance = allowance
        write = pool.submit(storage.write, f"{url}/file", lambda file: file.write(bytes(size)), cancelled)
        assert proxy.stalled.wait(60)
        cancelled.set()
        assert isinstance(write.exception(PROMPT), WriteCancelledError)
        proxy.allowance = float("inf")
        storage.write_bytes(f"{url}/next", b"x")

    assert server.keys(url) == ["next"]
    assert server.uploads(url) == []


def test_a_pause_between_attempts_ends_when_the_write_is_cancelled(url, proxy, monkeypatch):
    cancelled = threading.Event()
    monkeypatch.setattr(retries, "PAUSES", (19,))
    monkeypatch.setattr(retries.log, "warning", lambda *_: threading.Timer(0.1, cancelled.set).start())
    proxy.close()
    with ThreadPoolExecutor(1) as pool:
        write = pool.submit(storage.write, f"{url}/file", lambda file: file.write(b"x"), cancelled)
        assert isinstance(write.exception(PROMPT), WriteCancelledError)
