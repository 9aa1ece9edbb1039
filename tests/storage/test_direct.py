import errno
import fcntl
import multiprocessing
import os
import random
import time

import pytest
import xxhash

from trainhooks import storage
from trainhooks.storage import direct

BLOCK = direct._BLOCK
DATA = random.Random(0).randbytes(1 << 20) * (3 * BLOCK >> 20) + b"tail"


def write_in_odd_pieces(path, data):
    def produce(file):
        for start in range(0, len(data), 1_000_003):
            file.write(data[start : start + 1_000_003])

    return storage.write(str(path), produce)


@pytest.mark.parametrize("size", [0, 1, BLOCK - 1, BLOCK, len(DATA)])
def test_file_and_digest_are_right_at_any_size(tmp_path, size):
    digest = write_in_odd_pieces(tmp_path / "file", DATA[:size])
    assert (tmp_path / "file").read_bytes() == DATA[:size]
    assert digest == storage.Digest(size, xxhash.xxh3_128_hexdigest(DATA[:size]))


@pytest.mark.parametrize("refused", ["flag", "write"])
def test_mount_that_refuses_direct_io_gets_the_same_file(tmp_path, monkeypatch, refused):
    real_fcntl, real_pwrite, refusals = fcntl.fcntl, os.pwrite, []

    def refuse():
        refusals.append(refused)
        raise OSError(errno.EINVAL, "Invalid argument")

    def picky_fcntl(descriptor, command, flags=0):
        return refuse() if refused == "flag" and flags & os.O_DIRECT else real_fcntl(descriptor, command, flags)

    def picky_pwrite(descriptor, data, offset):
        return (
            refuse() if real_fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT else real_pwrite(descriptor, data, offset)
        )

    monkeypatch.setattr(fcntl, "fcntl", picky_fcntl)
    monkeypatch.setattr(os, "pwrite", picky_pwrite)
    write_in_odd_pieces(tmp_path / "file", DATA)
    assert refusals and (tmp_path / "file").read_bytes() == DATA


def test_short_writes_are_completed(tmp_path, monkeypatch):
    real = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, offset: real(descriptor, data[:3_000_001], offset))
    write_in_odd_pieces(tmp_path / "file", DATA)
    assert (tmp_path / "file").read_bytes() == DATA


@pytest.mark.parametrize("failing_block", [0, 2, 3])
def test_error_on_a_writer_thread_is_raised_and_the_old_file_stays(tmp_path, monkeypatch, failing_block):
    real = os.pwrite

    def pwrite(descriptor, data, offset):
        if offset == failing_block * BLOCK:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(descriptor, data, offset)

    (tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(os, "pwrite", pwrite)
    with pytest.raises(OSError, match="file: No space left"):
        write_in_odd_pieces(tmp_path / "file", DATA)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def lend_and_overwrite(path, parts):
    """Each part is bytes to write, or where in the same memory to lend from. Returns what the file should hold."""
    memory = direct.allocate(len(DATA))
    memory[:] = DATA

    def produce(file):
        with file.borrowing() as lend:
            for part in parts:
                file.write(part) if isinstance(part, bytes) else lend(memoryview(memory)[part])
        memory[:] = bytes(len(DATA))
        file.write(b"end")

    digest = storage.write(str(path), produce)
    expected = b"".join(part if isinstance(part, bytes) else DATA[part] for part in parts) + b"end"
    assert digest == storage.Digest(len(expected), xxhash.xxh3_128_hexdigest(expected))
    return expected


LENT = {
    "all": [slice(None)],
    "less than a block": [slice(1 << 20)],
    "with gaps": [bytes(4096), slice(4096, 3_000_000), b"x" * (-3_000_000 % 4096), slice(8192, None)],
    "unaligned in memory": [slice(64, None)],
    "unaligned in the file": [b"x", slice(None)],
}


@pytest.mark.parametrize("most", [None, 1 << 20], ids=["slow writes", "short writes"])
@pytest.mark.parametrize("parts", LENT.values(), ids=LENT)
def test_lent_memory_is_on_its_way_to_disk_only_until_the_loan_ends(tmp_path, monkeypatch, parts, most):
    real = os.pwrite

    def pwritev(descriptor, pieces, offset):
        time.sleep(0 if most else 0.01)
        aligned = direct.allocate(sum(map(len, pieces)))
        return real(descriptor, memoryview(aligned)[: aligned.write(b"".join(pieces)[:most])], offset)

    monkeypatch.setattr(os, "pwritev", pwritev)
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, offset: pwritev(descriptor, [data], offset))
    expected = lend_and_overwrite(tmp_path / "file", parts)
    assert (tmp_path / "file").read_bytes() == expected


def test_error_in_writing_lent_memory_is_raised(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwritev", full)
    with pytest.raises(OSError, match="file: No space left"):
        lend_and_overwrite(tmp_path / "file", LENT["with gaps"])
    assert not list(tmp_path.iterdir())


def test_forked_child_does_not_reuse_blocks_whose_pages_it_lacks(tmp_path):
    write_in_odd_pieces(tmp_path / "parent", DATA)
    child = multiprocessing.get_context("fork").Process(target=write_in_odd_pieces, args=(tmp_path / "child", DATA))
    child.start()
    child.join()
    assert (tmp_path / "child").read_bytes() == DATA


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_writes_and_loans_gives_the_bytes_in_order(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(direct, "_LENT_AT_ONCE", 3 << 20)
    dice, parts, size = random.Random(seed), [], 0
    for _ in range(12):
        start, length = dice.choice([0, 64, 8192]), dice.choice([1, 4096, 300_000, 1 << 20, BLOCK, BLOCK + 5])
        padding = dice.choice([0, *[-size % direct.PAGE] * 3])
        parts += [bytes(padding), DATA[:length] if dice.random() < 0.3 else slice(start, start + length)]
        size += padding + length
    expected = lend_and_overwrite(tmp_path / "file", parts)
    assert (tmp_path / "file").read_bytes() == expected


@pytest.mark.parametrize("size", [1 << 20, len(DATA)])
def test_file_ends_with_its_bytes_though_more_were_expected(tmp_path, size):
    def produce(file):
        with file.borrowing(2 * len(DATA)) as lend:
            lend(memoryview(DATA)[:size])

    storage.write(str(tmp_path / "file"), produce)
    assert (tmp_path / "file").read_bytes() == DATA[:size]


def test_room_that_a_failed_reservation_took_is_given_back_at_once(tmp_path, monkeypatch):
    def reserve(descriptor, start, size):
        os.posix_fallocate(descriptor, start, size // 2)
        return False

    def produce(file):
        with file.borrowing(10 * len(DATA)) as lend:
            lend(memoryview(DATA))
            sizes.extend(path.stat().st_size for path in tmp_path.iterdir())

    sizes = []
    monkeypatch.setattr(direct.pages, "reserve", reserve)
    storage.write(str(tmp_path / "file"), produce)
    assert max(sizes) <= len(DATA) and (tmp_path / "file").read_bytes() == DATA
