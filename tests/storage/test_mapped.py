import io
import os

import pytest

from trainhooks.storage import activity, mapped
from trainhooks.storage.digest import digest_of


@pytest.mark.parametrize("size", [0, 1, 1 << 16, (3 << 16) + 5])
def test_a_file_has_the_same_digest_mapped_as_read(tmp_path, monkeypatch, size):
    monkeypatch.setattr(mapped, "_WINDOW", 1 << 16)
    (tmp_path / "file").write_bytes(os.urandom(size))
    monkeypatch.setattr(activity, "note", lambda: signs_of_life.append(None))
    signs_of_life = []
    with open(tmp_path / "file", "rb") as file:
        if (digest := mapped.digest_in_place(file)) is None:
            pytest.skip("needs Linux 5.14")
        assert len(signs_of_life) == -(-size >> 16)
        assert digest == digest_of(file)


def test_pages_that_cannot_be_had_leave_the_file_to_be_read_and_raise_no_sigbus(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(bytes(1 << 18))
    advise = mapped.advise
    monkeypatch.setattr(mapped, "advise", lambda *arguments: (os.truncate(path, 0), advise(*arguments))[1])
    with open(path, "rb") as file:
        assert mapped.digest_in_place(file) is None
    assert mapped.digest_in_place(io.BytesIO(b"no descriptor")) is None
