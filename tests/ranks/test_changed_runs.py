"""``output_from``, forks and ``override`` on several ranks."""

import pytest

import trainhooks as th
from tests.ranks.jobs import Gathered, Replicated, Sharded, whole
from tests.training import assert_same

pytestmark = pytest.mark.ranks(2)
every_job = pytest.mark.parametrize("kind", [Replicated, Sharded, Gathered])


@every_job
def test_outputs_hold_the_average_whole(folder, kind):
    job = kind(folder)
    job.train(1, processor=job.processor(output_from="average"))
    expected = job.weights | whole(job.average.values)
    expected["second.weight"] = expected["first.weight"]
    found = th.load_weights(folder / "output")
    assert_same(
        {name: found[name] for name in found if "running" not in name},
        {name: expected[name] for name in expected if "running" not in name},
    )
