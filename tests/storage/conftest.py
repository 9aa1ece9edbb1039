import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def tmp_path():
    """Not in memory, as it is elsewhere: only a disk's file system holds direct writes to their alignment."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
