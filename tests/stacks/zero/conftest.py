"""The ``ranks`` marker of tests/ranks, with launches of their own: only those may be able to import DeepSpeed."""

from pathlib import Path

import pytest

from tests.ranks import conftest as ranks
from tests.stacks.zero.installation import FOLDER

globals().update({name: value for name, value in vars(ranks).items() if name.startswith("pytest_")})
_on_ranks, process_group = ranks._on_ranks, ranks.process_group
folder, earlier, rank, background = ranks.folder, ranks.earlier, ranks.rank, ranks.background


@pytest.fixture(scope="session")
def launches(request, tmp_path_factory):
    if not FOLDER.is_dir():
        pytest.skip("make test-stacks installs DeepSpeed")
    if ranks.ROOT:
        return None
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if hasattr(request.config, "workerinput") else base) / "zero"
    root.mkdir(exist_ok=True)
    return ranks.Launches(root, [item for item in request.session.items if item.path.parent == Path(__file__).parent])
