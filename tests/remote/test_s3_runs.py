"""A run folder in a bucket gives what a local one does."""

import collections

import pytest
import torch

import trainhooks as th
from tests.journal.jobs import Reporting
from tests.journal.test_rollback import assert_ends_alike, without
from tests.processors.test_output_kernels import head_of
from tests.processors.test_output_kernels import launch as launch_with_kernels
from tests.training import Job, StopAt, assert_same, contents, names

PROCESSORS = [th.CheckpointProcessor, th.SafetensorsProcessor, th.ShardedProcessor]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("processor", PROCESSORS)
def test_resume_is_exact(url, server, tmp_path, processor, background):
    def train(directory, *more, seed=0):
        hooks = [th.CheckpointHook(keep_last=1), *more]
        return Job(directory, seed).train(2, hooks, processor=processor(), background=background)

    straight = train(tmp_path)
    assert train(url, StopAt(step=4)).exit_code == 75
    resumed = train(url, seed=1)

    assert resumed.run.resumed_from == f"{url}/iter_4"
    assert_same(resumed.weights, straight.weights)
    assert_same(resumed.optimizer.state_dict(), straight.optimizer.state_dict())
    assert [key for key in server.keys(url) if not key.startswith("journal/")] == sorted(contents(tmp_path))
    for source in (url, f"{url}/epoch_2", f"{url}/output"):
        assert_same(dict(th.load_weights(source)), straight.weights)


def test_best_and_last_are_kept_and_their_outputs_are_copied_on_the_server(url, server, requests):
    Job(url).train(4, [th.CheckpointHook(keep_last=1), th.BestCheckpointHook("score")], scores=[0.1, 0.9, 0.3, 0.2])

    assert names(url) == ["epoch_2", "epoch_4"]
    assert server.get(f"{url}/output/pytorch_model.bin") == server.get(f"{url}/epoch_4.pth")
    assert server.get(f"{url}/output_best/pytorch_model.bin") == server.get(f"{url}/epoch_2.pth")
    assert {method for method, key in requests if key.endswith("pytorch_model.bin")} == {"head_object", "copy_object"}
    assert not [key for method, key in requests if method == "get_object" and key.endswith(".pth")]


def test_files_of_output_kernels_are_kept_up_to_date_and_checked(url, server):
    launch_with_kernels(url, 7, skip_frozen=True)
    assert_same(dict(th.load_weights(f"{url}/output")), head_of(f"{url}/iter_7"))
    launch_with_kernels(url, skip_frozen=True)
    assert_same(dict(th.load_weights(f"{url}/output_best")), head_of(f"{url}/epoch_2"))
    assert "output_best/parts/bias.safetensors" in server.keys(url)
    assert {check.status for check in th.tools.verify(url).checks} == {"ok"}


def test_a_save_writes_its_manifest_last_and_its_cost_does_not_grow(url, requests):
    job, costs = Job(url), []
    with job.open([th.CheckpointHook(every_steps=1, keep_last=2)], background=False) as run:
        for _ in range(5):
            requests.clear()
            job.step()
            run.step_end()
            costs.append(collections.Counter(method for method, _ in requests))
        puts = [
            key.rpartition("/")[2] for method, key in requests if method in ("put_object", "complete_multipart_upload")
        ]

    assert [name for name in puts if name.startswith("iter_5")][2:] == ["iter_5.json"]
    assert costs[-1] == costs[-2]
    assert costs[-1].total() <= 78


@pytest.mark.parametrize("processor", [th.CheckpointProcessor, th.ShardedProcessor])
def test_a_name_can_be_saved_again(url, server, processor):
    job = Job(url)
    processor().save_checkpoints(job.state, f"{url}/latest")
    keys = server.keys(url)
    job.step()
    processor().save_checkpoints(job.state, f"{url}/latest")

    assert server.keys(url) == keys
    assert_same(dict(th.load_weights(f"{url}/latest")), job.weights)


def test_resume_from_a_bucket_leaves_it_untouched(url, requests, tmp_path):
    Job(url).train(1)
    requests.clear()
    resumed = Job(tmp_path / "next", seed=1).train(2, [th.CheckpointHook(), th.LoadCheckpointHook(resume_from=url)])

    assert_same(resumed.weights, Job(tmp_path / "straight").train(2).weights)
    assert {method for method, _ in requests} <= {"get_object", "head_object", "list_objects_v2"}
    with pytest.raises(th.TrainhooksError, match="epoch_9"):
        Job(tmp_path / "typo").train(1, [th.LoadCheckpointHook(resume_from=f"{url}/epoch_9")])


def test_skipped_parameters_stay_out_of_checkpoints_and_reach_the_output(url, server, tmp_path):
    def train(directory, *more):
        job = Job(directory)
        job.model.backbone[0].requires_grad_(False)
        return job.train(2, [th.CheckpointHook(), *more], processor=th.CheckpointProcessor("backbone.0.*"))

    train(url, StopAt(step=4))
    resumed = train(url)
    (tmp_path / "model.pth").write_bytes(server.get(f"{url}/epoch_2.pth"))

    assert "backbone.0.weight" not in torch.load(tmp_path / "model.pth", weights_only=True)
    assert_same(resumed.weights, train(tmp_path / "straight").weights)
    assert_same(dict(th.load_weights(f"{url}/output/pytorch_model.bin")), resumed.weights)


@pytest.mark.parametrize("name", ["epoch_2.pth", "epoch_2.json"])
def test_damage_is_set_aside(url, server, tmp_path, name):
    Job(url).train(2)
    data = bytearray(server.get(f"{url}/{name}"))
    data[len(data) // 2] ^= 1
    server.put(f"{url}/{name}", bytes(data))
    resumed = Job(url, seed=1).train(2)

    assert resumed.run.resumed_from == f"{url}/epoch_1"
    assert_same(resumed.weights, Job(tmp_path).train(2).weights)
    (aside,) = [key for key in server.keys(url) if key.startswith("damaged/") and key.endswith(name)]
    assert server.get(f"{url}/{aside}") == data


def test_history_status_and_rollback(url, tmp_path):
    Reporting(url).train(3, [th.CheckpointHook(), StopAt(7)])
    assert (th.tools.status(url).state, th.tools.status(url).step) == ("preempted", 7)
    th.tools.rollback(url, "epoch_1", skip_batches=1)
    assert_ends_alike(Reporting(url).train(3), without(tmp_path, [(1, 0)]))
    assert [run.state for run in th.tools.status(url.rpartition("/")[0]) if run.directory == url] == ["finished"]


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("in_bucket", ["parent", "fork", "parent fork"])
def test_a_fork_keeps_its_parents_best_and_ends_as_the_parent_did(url, tmp_path, processor, in_bucket):
    def train(directory, *more, seed=0):
        hooks = [th.CheckpointHook(), th.BestCheckpointHook("score"), *more]
        return Job(directory, seed).train(4, hooks, scores=[5, 8, 6, 7], processor=processor())

    parent, fork = (f"{url if name in in_bucket else tmp_path}/{name}" for name in ("parent", "fork"))
    straight = train(parent)
    forked = train(fork, th.LoadCheckpointHook(resume_from=f"{parent}/epoch_3"), seed=1)

    assert_same(forked.weights, straight.weights)
    assert names(fork) == ["inherited_epoch_2", "epoch_4"]
    assert_same(dict(th.load_weights(f"{fork}/output_best")), dict(th.load_weights(f"{parent}/epoch_2")))
    assert {check.status for check in th.tools.verify(fork).checks} == {"ok"}
