"""Readers get a whole checkpoint or a clear error, even while a trainer saves and prunes."""

import itertools
import os

import pytest

import trainhooks as th
from tests.durability import faults
from tests.durability.stamped import Stamped, number_in
from tests.folder.pairs import save
from tests.training import names
from trainhooks.folder import commit, outputs


def test_order_comes_from_the_manifests_and_other_json_is_ignored(tmp_path, caplog):
    save(tmp_path / "b", step=9)
    save(tmp_path / "a", step=10)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "notes.json").write_text("not JSON")
    (tmp_path / "folder.json").mkdir()
    (tmp_path / "dangling.json").symlink_to("nowhere")
    assert names(tmp_path) == ["b", "a"]
    assert not caplog.records


def test_checkpoints_can_be_compared_as_sets(tmp_path):
    first = save(tmp_path / "a", step=1, metrics={"loss": 1.0})
    second = save(tmp_path / "b", step=2)
    assert set(th.list_checkpoints(tmp_path)) - {first.checkpoint} == {second.checkpoint}


def test_pipe_in_place_of_a_manifest_is_an_error_and_not_a_hang(tmp_path):
    os.mkfifo(tmp_path / "epoch_1.json")
    with pytest.raises(th.StorageError, match="pipe"):
        names(tmp_path)


def test_listing_that_is_always_overtaken_is_an_error_and_not_an_empty_folder(tmp_path):
    newest, steps, writing = [save(tmp_path / "iter_0")], itertools.count(1), []

    def overtake(call, path):
        if call == "read" and not writing:
            writing.append(True)
            newest.append(save(tmp_path / f"iter_{next(steps)}"))
            commit.remove(newest.pop(0))
            writing.clear()

    with faults.failing(overtake), pytest.raises(th.StorageError, match="Try again"):
        names(tmp_path)


READERS = {
    "list": lambda folder: th.list_checkpoints(folder)[-1].metrics["number"],
    "newest": lambda folder: number_in(th.load_weights(folder)),
    "by name": lambda folder: number_in(th.load_weights(folder / "epoch_1")),
    "output": lambda folder: bool(outputs.verify_output(str(folder / "output"))) + 1,
    "output weights": lambda folder: number_in(th.load_weights(folder / "output")),
}


@pytest.mark.parametrize("again", [False, True], ids=["pruned", "saved again"])
@pytest.mark.parametrize("reader", READERS)
def test_reader_that_is_overtaken_at_any_call_sees_no_damage(tmp_path, reader, again):
    for moment in itertools.count():
        job, calls = Stamped(tmp_path / str(moment)), itertools.count()

        def overtake(call, path, job=job, calls=calls, moment=moment):
            if job.reported == 1 and next(calls) == moment:
                job.save(again=again)

        with faults.failing(lambda call, path: None), job.run:
            job.save()
            with faults.failing(overtake):
                try:
                    assert READERS[reader](tmp_path / str(moment)) in (1, 2)
                except th.StorageError as error:
                    assert "epoch_1" in str(error)
        if job.reported == 1:
            assert moment > 1
            break
