"""A processor with a format of its own works wherever the library's own do."""

import functools
import shutil

import pytest

import trainhooks as th
from tests.cli.commands import cli
from tests.processors.own_formats import Npz, Scrambled, ScrambledShards
from tests.training import Job, StopAt, assert_same, contents, flip_bit

each = pytest.mark.parametrize("kind", [Npz, Scrambled, ScrambledShards])


def started_from(folder, source, kind, **options):
    return Job(folder, seed=1).train(0, [th.LoadCheckpointHook(resume_from=source, **options)], processor=kind())


@each
def test_resumes_exactly_and_its_output_loads(tmp_path, kind):
    Job(tmp_path / "run").train(2, [StopAt(4)], processor=kind())
    job = Job(tmp_path / "run").train(2, processor=kind())
    assert_same(job.weights, Job(tmp_path / "straight").train(2).weights)
    output = shutil.copytree(tmp_path / "run/output", tmp_path / "elsewhere")
    assert_same(started_from(tmp_path / "new", output, kind, load_all_state=False).weights, job.weights)
    for path in (tmp_path / "run", output, *output.glob("*model*")):
        assert_same(dict(th.load_weights(path, processor=kind())), job.weights)


@pytest.mark.parametrize("kind", [Npz, Scrambled])
def test_copied_pair_loads_by_its_prefix_or_either_file(tmp_path, kind):
    job = Job(tmp_path / "run").train(1, processor=kind())
    files = [shutil.copy(file, tmp_path) for file in (tmp_path / "run").glob("epoch_1*") if file.suffix != ".json"]
    for number, source in enumerate([tmp_path / "epoch_1", *files]):
        copy = started_from(tmp_path / str(number), source, kind)
        assert_same((copy.weights, copy.optimizer.state_dict()), (job.weights, job.optimizer.state_dict()))
        assert th.tools.diff(source, tmp_path / "run", processor=kind()).identical


def test_copy_that_nothing_vouches_for_says_so_and_a_damaged_zip_is_refused(tmp_path, caplog):
    for kind in (Npz, Scrambled):
        Job(tmp_path / kind.__name__).train(1, processor=kind())
        (tmp_path / kind.__name__ / "epoch_1.json").unlink()
    started_from(tmp_path / "a", tmp_path / "Scrambled/epoch_1", Scrambled)
    assert "cannot be checked for damage" in caplog.text
    flip_bit(tmp_path / "Npz/epoch_1.npz", 200)
    with pytest.raises(th.DamageError):
        started_from(tmp_path / "b", tmp_path / "Npz/epoch_1", Npz)


@each
def test_other_tools_weights_still_load(tmp_path, kind):
    job = Job(tmp_path / "run").train(1)
    th.tools.export(tmp_path / "run", tmp_path / "pretrained.pth")
    started = started_from(tmp_path / "new", tmp_path / "pretrained.pth", kind, load_all_state=False)
    assert_same(started.weights, job.weights)


@each
def test_commands_name_the_processor_and_work_when_given_it(tmp_path, kind):
    run, flag = tmp_path / "run", f"--processor={kind.__module__}.{kind.__name__}"
    job = Job(run).train(1, processor=kind())
    for command in (["inspect", run], ["diff", run, run / "output"], ["export", run, tmp_path / "model.safetensors"]):
        refused = cli(*command, status=2)
        assert kind.__name__ in refused.err and "--processor" in refused.err
        cli(*command, flag)
    cli("verify", run)
    assert_same(dict(th.load_weights(tmp_path / "model.safetensors")), job.weights)


@each
def test_launch_without_the_processor_takes_nothing_for_damaged(tmp_path, kind):
    Job(tmp_path).train(2, processor=kind())
    before = contents(tmp_path)
    with pytest.raises(th.FormatError, match=kind.__name__) as refusal:
        Job(tmp_path).train(3)
    assert not isinstance(refusal.value, th.DamageError)
    assert contents(tmp_path) == before


def test_a_save_enters_the_processor_once(tmp_path):
    calls = []

    class Counting(th.CheckpointProcessor):
        def save_checkpoints(self, state, prefix):
            calls.append(prefix)
            return super().save_checkpoints(state, prefix)

    Job(tmp_path).train(2, processor=Counting())
    assert calls == [str(tmp_path / "epoch_1"), str(tmp_path / "epoch_2")]


def test_override_that_shards_would_bypass_is_refused_at_the_start(tmp_path):
    class OneWay(th.ShardedProcessor):
        @functools.wraps(th.ShardedProcessor.save_model_state)
        def save_model_state(self, state_dict, file):
            super().save_model_state(state_dict, file)

    with pytest.raises(th.UsageError, match="Override both"), Job(tmp_path).open(processor=OneWay()):
        pass


@each
def test_inspect_reads_an_outputs_file(tmp_path, kind):
    job = Job(tmp_path).train(1, processor=kind())
    (file,) = tmp_path.glob("output/*model*")
    assert {row.name for row in th.tools.inspect(file, processor=kind()).tensors} == set(job.weights)


@pytest.mark.parametrize(("before", "after"), [(th.CheckpointProcessor, Npz), (th.ShardedProcessor, ScrambledShards)])
def test_run_may_take_up_a_format_of_its_own_midway(tmp_path, before, after):
    Job(tmp_path / "run").train(2, [StopAt(4)], processor=before())
    job = Job(tmp_path / "run").train(2, processor=after())
    assert_same(job.weights, Job(tmp_path / "straight").train(2).weights)


@pytest.mark.parametrize("readable", [False, True])
def test_writer_without_a_reader_is_told_at_its_first_save(tmp_path, readable, caplog):
    class OneSided(th.CheckpointProcessor):
        def save_model_state(self, state_dict, file):
            (th.CheckpointProcessor if readable else Npz).save_model_state(self, state_dict, file)

    Job(tmp_path).train(2, processor=OneSided())
    assert caplog.text.count("until OneSided overrides load_model_state") == (not readable)
