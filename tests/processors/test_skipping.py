import pytest
import torch
from torch import nn

import trainhooks as th
from tests.training import Job, StopAt, assert_same

PROCESSORS = [th.CheckpointProcessor, th.SafetensorsProcessor, th.ShardedProcessor]


def frozen_job(directory, seed=0, batch_norm_trains=False):
    job = Job(directory, seed)
    job.model.backbone.requires_grad_(False).train(batch_norm_trains)
    return job


def skipping(processor=th.CheckpointProcessor):
    return processor(skip_saving_parameters=["backbone.*"])


def set_backbone(model):
    for parameter in model.backbone.parameters():
        nn.init.constant_(parameter, 0.25)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_skipped_backbone_resumes_exactly_and_outputs_are_whole_only_at_the_end(tmp_path, processor):
    def launch(folder, *extra, **arguments):
        hooks = [th.CheckpointHook(), th.BestCheckpointHook("score"), *extra]
        return frozen_job(tmp_path / folder).train(3, hooks, [1, 3, 2], **arguments)

    expected = launch("a").weights
    launch("b", StopAt(7), processor=skipping(processor))
    assert list(th.load_weights(tmp_path / "b/iter_7")) == ["head.weight", "head.bias"]
    assert not [path for path in tmp_path.glob("b/output*/*") if "model" in path.name]
    assert_same(launch("b", processor=skipping(processor)).weights, expected)
    for output in ("output", "output_best"):
        assert_same(th.load_weights(tmp_path / "b" / output), th.load_weights(tmp_path / "a" / output))


def test_whole_output_of_an_earlier_end_does_not_pass_for_the_newest(tmp_path):
    frozen_job(tmp_path).train(1, processor=skipping())
    assert (tmp_path / "output/pytorch_model.bin").exists()
    frozen_job(tmp_path).train(3, [StopAt(5)], processor=skipping())
    assert not (tmp_path / "output/pytorch_model.bin").exists()


@pytest.mark.parametrize("load_all_state", [True, False])
def test_another_base_is_an_error_that_names_the_tensors(tmp_path, load_all_state):
    frozen_job(tmp_path).train(1, processor=skipping())
    other = frozen_job(tmp_path)
    other.model.backbone[0].bias[0] += 1e-6
    before = other.weights
    with pytest.raises(th.MismatchError, match="not the same: .?backbone.0.bias"):
        th.CheckpointProcessor().load_checkpoints(tmp_path, other.state, load_all_state=load_all_state)
    assert_same(other.weights, before)


def test_only_declared_keys_may_be_absent(tmp_path):
    frozen_job(tmp_path).train(1, processor=skipping())
    job = frozen_job(tmp_path)
    job.model.backbone.append(nn.Linear(6, 6).requires_grad_(False))
    with pytest.raises(th.MismatchError, match="backbone.2"):
        job.train(1, processor=skipping())


def test_trainable_weight_is_refused_at_the_start(tmp_path):
    with pytest.raises(th.UsageError, match="still train"):
        Job(tmp_path).open(processor=skipping()).__enter__()


def test_alias_of_a_skipped_tensor_is_skipped_too(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight.requires_grad_(False)
    with th.Run(tmp_path, model=model, processor=th.CheckpointProcessor("0.*")) as run:
        run.save()
    assert list(torch.load(tmp_path / "iter_0.pth")) == ["1.bias"]
    assert_same(th.load_weights(tmp_path / "output"), model.state_dict())


def test_batch_norm_statistics_that_change_are_stored_after_all(tmp_path):
    def launch(folder, stop):
        return frozen_job(tmp_path / folder, batch_norm_trains=True).train(2, [StopAt(stop)], processor=skipping())

    launch("b", 2)
    stored = torch.load(tmp_path / "b/iter_2.pth")
    assert "backbone.1.running_mean" in stored and "backbone.1.weight" not in stored
    launch("b", 4)
    assert_same(launch("b", None).weights, launch("a", None).weights)


class Thaw(th.Hook):
    def before_step(self, context):
        context.state.model.backbone.requires_grad_(context.progress.epoch >= 1)


@pytest.mark.parametrize("stop", [None, 2, 5])
def test_layer_unfrozen_after_the_best_epoch_is_stored_and_the_best_is_still_whole(tmp_path, monkeypatch, stop):
    # As for tensors too large to be copied just in case.
    monkeypatch.setattr("trainhooks.state.frozen_base._SPARE_BYTES", 0)

    def launch(folder, stop=None, **arguments):
        hooks = [
            th.CheckpointHook(keep_last=1),
            th.BestCheckpointHook("score", restore_best=True),
            Thaw(),
            StopAt(stop),
        ]
        return frozen_job(tmp_path / folder).train(3, hooks, [3, 2, 1], **arguments)

    expected = launch("a").weights
    launch("b", stop, processor=skipping())
    assert_same(launch("b", processor=skipping()).weights, expected)
    for output in ("output", "output_best"):
        assert_same(th.load_weights(tmp_path / "b" / output), th.load_weights(tmp_path / "a" / output))


def test_initializer_runs_again_before_a_resume_when_something_is_skipped(tmp_path):
    def launch(folder, seed, stop=None):
        hooks = [th.LoadCheckpointHook(model_weight_initializer=set_backbone), StopAt(stop)]
        return frozen_job(tmp_path / folder, seed).train(2, hooks, processor=skipping())

    launch("b", 0, stop=4)
    assert_same(launch("b", 1).weights, launch("a", 0).weights)


def test_weights_from_resume_from_are_the_base_too(tmp_path):
    Job(tmp_path / "base").train(1)

    def launch(folder, seed, stop=None):
        hooks = [th.LoadCheckpointHook(resume_from=tmp_path / "base", load_all_state=False), StopAt(stop)]
        return frozen_job(tmp_path / folder, seed).train(2, hooks, processor=skipping())

    launch("b", 0, stop=4)
    assert list(torch.load(tmp_path / "b/iter_4.pth")) == ["head.weight", "head.bias"]
    assert_same(launch("b", 1).weights, launch("a", 0).weights)


def test_initializer_that_will_not_run_again_may_not_touch_skipped_tensors(tmp_path):
    load = th.LoadCheckpointHook(model_weight_initializer=set_backbone, initialize_after_preemption=False)
    with pytest.raises(th.MismatchError, match="backbone.*initialize_after_preemption=True.*stop skipping"):
        frozen_job(tmp_path).train(1, [load], processor=skipping())


def test_second_stage_that_skips_nothing_still_gets_its_base(tmp_path):
    hooks = [th.CheckpointHook(), th.LoadCheckpointHook(model_weight_initializer=set_backbone)]
    first = frozen_job(tmp_path).train(1, hooks, processor=skipping())
    assert_same(Job(tmp_path, seed=1).train(1, hooks).weights, first.weights)


def test_sam2_checkpoint_may_lack_what_this_run_skips(tmp_path):
    source = frozen_job(tmp_path / "a").train(1)
    head = {name: value for name, value in source.weights.items() if name.startswith("head")}
    torch.save(
        {"model": head, "optimizer": source.optimizer.state_dict(), "epoch": 1, "steps": {"train": 3}},
        tmp_path / "c.pt",
    )
    job = frozen_job(tmp_path / "b").train(
        1, [th.LoadCheckpointHook(resume_from=tmp_path / "c.pt")], processor=skipping()
    )
    assert_same(job.weights, source.weights)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_skip_frozen_needs_no_patterns(tmp_path, processor):
    expected = frozen_job(tmp_path / "a").train(2).weights
    frozen_job(tmp_path / "b").train(2, [StopAt(4)], processor=processor(skip_frozen=True))
    assert list(th.load_weights(tmp_path / "b/iter_4")) == ["head.weight", "head.bias"]
    assert_same(frozen_job(tmp_path / "b").train(2, processor=processor(skip_frozen=True)).weights, expected)
    assert_same(dict(th.load_weights(tmp_path / "b/output")), expected)


def test_skip_frozen_with_nothing_frozen_stores_all_and_links_the_output(tmp_path):
    job = Job(tmp_path).train(2, [StopAt(4)], processor=th.CheckpointProcessor(skip_frozen=True))
    assert_same(dict(th.load_weights(tmp_path / "output")), job.weights)


def test_skip_frozen_keeps_the_buffers_of_layers_that_train_and_takes_names_literally(tmp_path):
    model = nn.ModuleDict({"a[0]": nn.Linear(2, 2).requires_grad_(False), "a0": nn.BatchNorm1d(2)})
    model["a0"].bias.requires_grad_(False)
    th.CheckpointProcessor(skip_frozen=True).save_checkpoints(th.TrainingState(model), tmp_path / "one")
    assert set(model.state_dict()) - set(torch.load(tmp_path / "one.pth")) == {"a[0].weight", "a[0].bias", "a0.bias"}


def test_skip_frozen_runs_the_initializer_again_and_guards_the_base_where_it_may_not(tmp_path):
    def launch(folder, seed, stop=None, **policy):
        hooks = [th.LoadCheckpointHook(model_weight_initializer=set_backbone, **policy), StopAt(stop)]
        return frozen_job(tmp_path / folder, seed).train(2, hooks, processor=th.CheckpointProcessor(skip_frozen=True))

    launch("b", 0, 2)
    assert_same(launch("b", 1).weights, launch("a", 0).weights)
    with pytest.raises(th.MismatchError, match="initializer set tensors that checkpoints leave out"):
        launch("c", 0, initialize_after_preemption=False)


def test_skip_frozen_takes_no_text():
    with pytest.raises(th.UsageError, match="True or False"):
        th.CheckpointProcessor(skip_frozen="no")
