"""A local run folder with its mirror on a real S3 server."""

import subprocess
import sys

import pytest

import trainhooks as th
from tests.saving.test_mirror import SCORES, At, hooks
from tests.training import Job, StopAt, assert_same, names
from trainhooks import tools

NEWER = "import sys; from tests.training import Job; Job(sys.argv[1]).train(4, mirror=sys.argv[2])"


def test_a_new_machine_carries_on_from_the_bucket(tmp_path, url, requests):
    unbroken = Job(tmp_path / "unbroken").train(4, hooks(), SCORES)
    Job(tmp_path / "a").train(4, hooks(StopAt(7)), SCORES, mirror=url)
    assert tools.status(url).state == "preempted"
    job = Job(tmp_path / "b").train(4, hooks(), SCORES, mirror=url)
    assert job.run.resumed_from.endswith("b/iter_7")
    assert_same(job.weights, unbroken.weights)
    assert names(url) == names(unbroken.directory)
    assert tools.history(url) == tools.history(unbroken.directory)
    for name in ("output", "output_best"):
        assert_same(*(dict(th.weights.load_weights(f"{run}/{name}")) for run in (url, unbroken.directory)))
    # The store copies an output's weights by itself.
    assert {method for method, key in requests if str(key).endswith(".bin")}.isdisjoint({"put_object", "upload_part"})


def test_a_job_whose_mirror_was_taken_over_stops_and_changes_nothing_there(tmp_path, url):
    def newer_launch():
        subprocess.run([sys.executable, "-c", NEWER, tmp_path / "b", url], check=True)
        finished.extend(th.list_checkpoints(url))

    finished = []
    Job(tmp_path / "a").train(4, hooks(StopAt(2)), SCORES, mirror=url)
    with pytest.raises(th.TrainhooksError, match="taken over by a newer job"):
        Job(tmp_path / "a").train(4, hooks(At(3, newer_launch)), [9, 9, 9, 9], mirror=url)
    assert th.list_checkpoints(url) == finished
