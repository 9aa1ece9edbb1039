import pytest

from tests.cluster import slurm


@pytest.fixture(scope="module")
def cluster():
    if obstacle := slurm.obstacle():
        pytest.skip(obstacle)
    with slurm.Cluster() as started:
        yield started
