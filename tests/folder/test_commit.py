"""Commit, removal and recovery touch only what is ours, whatever else the folder holds."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainhooks as th
from tests.folder.hostile import ESCAPES, VALUES, edited, seeded
from tests.folder.pairs import save, sealed
from tests.formats.test_manifest import RECORD
from tests.training import Job, contents, flip_bit, names
from trainhooks.folder import commit
from trainhooks.folder.catalogue import scan
from trainhooks.folder.verify import verify

SHARDS = {"model": ".distcp/part", "trainer_state": "_trainer_state.distcp/part"}


def with_victim(scratch):
    (scratch / "run/epoch_1_").mkdir(parents=True)
    (scratch / "victim").write_text("mine")
    return scratch / "run"


@seeded(100)
@given(st.lists(st.sampled_from([".pth", *ESCAPES]), max_size=3).map(json.dumps) | VALUES.map(json.dumps) | st.text())
def test_no_claim_reaches_outside_the_folder(tmp_path_factory, claim):
    run = with_victim(tmp_path_factory.mktemp("claim"))
    for name in ("epoch_1", "", ".", ".."):
        (run / f".{name}.trainhooks-claim").write_text(claim)
    commit.recover(str(run))
    assert (run.parent / "victim").exists()


@seeded(100)
@given(edited(RECORD))
def test_no_manifest_reaches_outside_the_folder(tmp_path_factory, record):
    run = with_victim(tmp_path_factory.mktemp("manifest"))
    (run / "epoch_1.json").write_bytes(sealed(record))
    try:
        catalogue = scan(str(run))
        for checkpoint in catalogue.records:
            commit.remove(checkpoint)
        for damaged in catalogue.damaged:
            commit.set_aside(damaged.path, None)
    except th.TrainhooksError as error:
        assert "epoch_1" in str(error)
    assert sorted(os.listdir(run.parent)) == ["run", "victim"]


def test_removal_does_not_follow_a_symbolic_link_out_of_the_folder(tmp_path):
    checkpoint = save(tmp_path / "run/epoch_1", suffixes=SHARDS)
    (tmp_path / "run/epoch_1.distcp").rename(tmp_path / "elsewhere")
    (tmp_path / "run/epoch_1.distcp").symlink_to(tmp_path / "elsewhere")
    commit.remove(checkpoint)
    assert list(contents(tmp_path)) == ["elsewhere/part"]
    assert not os.listdir(tmp_path / "run")


@pytest.mark.parametrize("name", ["epoch_1.pth", "epoch_1.json", "epoch_1_trainer_state.pth"])
def test_file_of_someone_elses_is_never_saved_over(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(th.UsageError, match=name):
        save(tmp_path / "epoch_1")
    assert contents(tmp_path) == {name: b"{}"}


def test_neighbours_outlive_removal_setting_aside_and_recovery(tmp_path):
    neighbours = [
        "epoch_1.pth.bak",
        "epoch_2_trainer_state.pth.bak",
        "epoch_10.pth",
        "epoch_1.distcp/notes",
        "._epoch_1.json",
    ]
    first = save(tmp_path / "epoch_1", suffixes=SHARDS)
    flip_bit(tmp_path / (save(tmp_path / "epoch_2").name + ".json"))
    for name in neighbours:
        (tmp_path / name).write_text("mine")
    commit.remove(first)
    commit.set_aside(str(tmp_path / "epoch_2"), None)
    commit.recover(str(tmp_path))
    assert {name for name in contents(tmp_path) if not name.startswith("damaged/")} == set(neighbours)


@pytest.mark.parametrize("name", ["lr_0.001", "a b", "检查点" * 20, "x.json.y"])
def test_unusual_name_is_saved_saved_again_and_removed(tmp_path, name):
    save(tmp_path / name)
    checkpoint = save(tmp_path / name, step=2)
    verify(checkpoint)
    assert th.list_checkpoints(tmp_path) == [checkpoint.checkpoint]
    commit.remove(checkpoint)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", [".hidden", "epoch_1.replacement"])
def test_name_that_a_listing_would_hide_or_mistake_is_refused(tmp_path, name):
    with pytest.raises(th.UsageError, match="name may not"):
        th.CheckpointProcessor().save_checkpoints(Job(tmp_path).state, tmp_path / name)


def test_folder_of_a_newer_version_is_refused_and_left_untouched(tmp_path):
    Job(tmp_path).train(2)
    newer = {**json.loads((tmp_path / "epoch_2.json").read_text()), "format_version": 3}
    (tmp_path / "epoch_2.json").write_bytes(sealed(newer))
    (tmp_path / ".epoch_3.trainhooks-claim").write_text('[".pth"]')
    (tmp_path / "epoch_3.pth").write_text("half")
    before, job = contents(tmp_path), Job(tmp_path)
    for attempt in (
        lambda: job.train(3, [th.CheckpointHook(keep_last=1)]),
        lambda: names(tmp_path),
        lambda: th.load_weights(tmp_path),
        lambda: th.CheckpointProcessor().save_checkpoints(job.state, tmp_path / "epoch_2"),
        lambda: th.CheckpointProcessor().remove_checkpoints(tmp_path / "epoch_2"),
    ):
        with pytest.raises(th.FormatError, match="Upgrade trainhooks"):
            attempt()
        assert contents(tmp_path) == before
