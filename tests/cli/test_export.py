import errno
import json
import weakref

import pytest
import torch
from safetensors.torch import load_file

import trainhooks as th
from tests.cli.commands import cli, drifting_run, frozen_run, saved, tied_model
from tests.training import Job, Net, StopAt, assert_same, contents, flip_bit
from tests.weights.models import Noted
from trainhooks import storage
from trainhooks.tools import destination
from trainhooks.tools.entries import Dense

DESTINATIONS = ["model.safetensors", "model.pth", "model.ckpt", "folder"]
PROCESSORS = [th.CheckpointProcessor, th.SafetensorsProcessor, th.ShardedProcessor]


def exported(source, dest, *flags):
    cli("export", source, dest, *flags)
    return th.load_weights(dest)


@pytest.mark.parametrize("name", DESTINATIONS)
def test_each_format_holds_the_newest_weights_and_the_run_is_unchanged(run, tmp_path, name):
    before = contents(run)
    weights = exported(run, tmp_path / "new" / name)
    assert_same(weights, th.load_weights(run / "epoch_5"))
    Net().load_state_dict(weights)
    assert contents(run) == before


def test_other_libraries_open_the_files(run, tmp_path):
    wanted = exported(run, tmp_path / "a.pth")
    assert_same(loaded := torch.load(tmp_path / "a.pth", weights_only=True, mmap=True), wanted)
    assert loaded._metadata["backbone.1"] == {"version": 2}
    assert cli("export", run, tmp_path / "a.safetensors", "--json").json["files"] == [str(tmp_path / "a.safetensors")]
    assert_same(load_file(tmp_path / "a.safetensors"), wanted)


@pytest.mark.parametrize(("flags", "epoch"), [("last", 5), ("best", 2), ("best --metric score --rule max", 5)])
def test_pick_takes_the_last_or_the_best(run, tmp_path, flags, epoch):
    assert_same(exported(run, tmp_path / "a.pth", "--pick", *flags.split()), th.load_weights(run / f"epoch_{epoch}"))


def test_a_damaged_best_is_not_replaced_by_the_next(run, tmp_path):
    flip_bit(run / "epoch_2.pth")
    assert "checksum" in cli("export", run, tmp_path / "a.pth", "--pick", "best", status=1).err
    assert not (tmp_path / "a.pth").exists()


@pytest.mark.parametrize(("pick", "epochs"), [("last", [3, 4, 5]), ("best", [1, 2, 3])])
def test_an_average_is_the_mean_with_the_newest_counters(run, tmp_path, pick, epochs):
    models = [th.load_weights(run / f"epoch_{epoch}") for epoch in epochs]
    wanted = {
        name: (sum(model[name].double() for model in models) / 3).float() if value.is_floating_point() else value
        for name, value in models[-1].items()
    }
    assert_same(exported(run, tmp_path / "a.safetensors", "--pick", pick, "--average", 3), wanted)


def test_an_average_of_half_precision_neither_overflows_nor_drifts(tmp_path):
    model = torch.nn.Linear(8, 8).half().requires_grad_(False)
    model.bias.fill_(60000)
    model.weight[0, :2] = torch.tensor([-0.0, -torch.inf])
    drifting_run(tmp_path / "run", model, epochs=3)
    cli("export", tmp_path / "run", tmp_path / "a.pth", "--average", 3)
    assert "bit for bit" in cli("diff", tmp_path / "a.pth", saved(tmp_path / "b.pth", model.state_dict())).out


def test_include_exclude_cast_and_rename_work_together(run, tmp_path):
    flags = "--include backbone.* --exclude *.bias --cast bfloat16 --rename backbone= --rename-regex ^1(?=[.])=norm"
    weights, source = exported(run, tmp_path / "a.pth", *flags.split()), th.load_weights(run)
    assert list(weights)[:2] == ["0.weight", "norm.weight"] and len(weights) == 5
    assert_same(weights["0.weight"], source["backbone.0.weight"].bfloat16())
    assert weights["norm.num_batches_tracked"].dtype == torch.int64


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("a.pth --include backbon.*", "Closest: 'backbone.*'"),
        ("a.pth --exclude *", "leaves nothing"),
        ("a.pth --rename body=x", "matches no key"),
        ("a.pth --rename head", "OLD=NEW"),
        ("a.pth --rename head=backbone.0", "would merge"),
        ("a.pth --rename-regex (=x", "no valid substitution"),
        ("a.pth --cast int8", "floating dtype"),
        ("a.pth --average 6", "holds 5 checkpoints"),
        ("a.pth --pick best --metric loss", "'score'"),
        ("a.pth --metric score", "--pick best"),
        ("a.pth --max-shard-size 1GB", "one file"),
        ("a.ckpt --cast float8_e4m3fn", "cannot hold"),
        ("a.onnx", "names no format"),
        ("a --max-shard-size much", "500MB"),
        ("a.pth --base run/epoch_1", "nothing to merge"),
        ("run/epoch_1.pth --force", "belongs to a run"),
        ("run/output/pytorch_model.bin --force", "belongs to a run"),
        ("run/output --force", "belongs to a run"),
        ("run --force", "belongs to a run"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(run, tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    assert said in cli("export", run, *arguments.split(), status=2).err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", DESTINATIONS)
def test_nothing_is_overwritten_unless_told_and_then_even_the_source_may_be(run, tmp_path, name):
    first = exported(run / "epoch_1", path := tmp_path / name)
    assert "--force" in cli("export", run, path, status=2).err
    assert_same(exported(path, path, "--force", "--cast", "half")["head.weight"], first["head.weight"].half())


def test_a_folder_keeps_its_old_weights_until_the_new_are_whole_and_then_none_of_them(run, tmp_path, monkeypatch):
    cli("export", run / "epoch_1", folder := tmp_path / "folder", "--max-shard-size", "100B")
    (folder / "README.md").write_text("mine")
    before, write = contents(folder), storage.write

    def fill_up(path, produce):
        if "00002-of" in path:
            raise th.StorageError(errno.ENOSPC, "No space left on device")
        return write(path, produce)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "write", fill_up)
        cli("export", run, folder, "--force", "--max-shard-size", "100B", status=2)
    assert contents(folder) == before
    assert_same(exported(run, folder, "--force"), th.load_weights(run))
    assert {path.name for path in folder.iterdir()} == {"README.md", "configuration.json", "model.safetensors"}


@pytest.mark.parametrize("name", ["model.safetensors", "model.pth", "folder"])
@pytest.mark.parametrize("processor", PROCESSORS)
def test_ties_survive_averaging_and_casting(tmp_path, name, processor):
    drifting_run(tmp_path / "run", tied_model(), processor=processor())
    flags = ["--max-shard-size", "10B"] if name == "folder" else []
    weights = exported(tmp_path / "run", tmp_path / name, "--average", 2, "--cast", "bfloat16", *flags)
    assert weights["head.weight"].data_ptr() == weights["embed.weight"].data_ptr()
    tied_model().load_state_dict(weights)


def test_a_cast_that_overflows_names_the_tensor(tmp_path):
    source = saved(tmp_path / "a.pth", {"large": torch.tensor([-1e5]), "mask": torch.tensor([-torch.inf])})
    warnings = cli("export", source, tmp_path / "b.pth", "--cast", "float16").err
    assert "'large' has values beyond 65504" in warnings and "mask" not in warnings


def test_a_component_is_exported_from_the_trainer_state(tmp_path):
    ema = Net()
    Job(tmp_path).train(1, components={"ema": ema})
    keys = "--key", "components", "--key", "ema"
    assert_same(exported(tmp_path / "epoch_1_trainer_state.pth", tmp_path / "ema.pth", *keys), ema.state_dict())


def test_a_view_does_not_bring_along_what_was_excluded(tmp_path):
    flat = torch.arange(100_000.0)
    source = saved(tmp_path / "flat.pth", {"kept": flat[:6].view(2, 3).T, "rest": flat[6:]})
    assert_same(exported(source, tmp_path / "a.pth", "--exclude", "rest"), {"kept": flat[:6].view(2, 3).T})
    assert (tmp_path / "a.pth").stat().st_size < 5000


def test_extra_state_goes_into_a_pth_and_is_refused_by_name_elsewhere(tmp_path):
    model = Noted()
    model.notes = {"calls": 2, "recipe": b"\x00\xff"}
    drifting_run(tmp_path / "run", model)
    assert exported(tmp_path / "run", tmp_path / "a.pth", "--average", 2)["_extra_state"] == model.notes
    assert "_extra_state" in cli("export", tmp_path / "run", tmp_path / "a.safetensors", status=2).err


@pytest.mark.parametrize("name", DESTINATIONS)
def test_one_tensor_is_in_memory_at_a_time(tmp_path, name):
    made, alive = [], []

    def make():
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref((tensor := torch.ones(3, 2)).untyped_storage()))
        return tensor

    entries = {f"w{number}": Dense(torch.float32, (3, 2), make) for number in range(6)}
    destination.write(destination.choose(str(tmp_path / name), None, force=False), entries, {}, 1000)
    assert len(alive) == 6 and max(alive) <= 1


@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_frozen_base_is_merged_back_and_a_different_one_refused(tmp_path, processor):
    base, other = (saved(tmp_path / f"base{seed}.pth", Job(None, seed).weights) for seed in (0, 1))
    job, run, dest = frozen_run(tmp_path / "run", processor), tmp_path / "run", tmp_path / "a.pth"
    assert "--base" in cli("export", run, dest, status=2).err
    assert "'backbone.0.weight'" in cli("export", run, dest, "--base", other, status=1).err
    assert_same(whole := exported(run, dest, "--base", base), job.weights)
    assert whole._metadata["backbone.1"] == {"version": 2}
    for flags in (["--partial"], ["--include", "head.*"]):
        assert list(exported(run, dest, "--force", *flags)) == ["head.weight", "head.bias"]
    mean = exported(run, dest, "--force", "--base", base, "--average", 2)
    assert_same(mean["backbone.0.weight"], job.weights["backbone.0.weight"])


def test_a_base_is_found_under_other_names_and_in_lower_precision(tmp_path):
    job = Job(tmp_path / "run")
    backbone = job.model.backbone.requires_grad_(False).eval()
    base = saved(tmp_path / "base.pth", backbone.bfloat16().state_dict())
    backbone.float()
    job.train(2, [th.CheckpointHook(), StopAt(epoch=1)], processor=th.CheckpointProcessor("backbone.*"))
    weights = exported(tmp_path / "run" / "output", tmp_path / "a.safetensors", "--base", base)
    assert_same(weights, job.weights)
    assert len(load_file(tmp_path / "a.safetensors")) == len(weights), "equal vectors are not tied"


def test_a_copied_pair_still_knows_that_it_is_partial(tmp_path):
    job = frozen_run(tmp_path / "run")
    (tmp_path / "run" / "epoch_2.json").unlink()
    source = tmp_path / "run" / "epoch_2.pth"
    assert "--base" in cli("export", source, tmp_path / "a.pth", status=2).err
    assert_same(exported(source, tmp_path / "a.pth", "--base", saved(tmp_path / "b.pth", job.weights)), job.weights)


def test_a_fine_tuned_transformer_opens_with_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, eos_token_id=0, bos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(tmp_path / "base")
    model.transformer.wte.requires_grad_(False)

    class Tokenizer:
        def save_pretrained(self, folder):
            storage.write_bytes(f"{folder}/tokenizer.json", b"{}")

    drifting_run(tmp_path / "run", model, processor=th.CheckpointProcessor("*.wte.*", tokenizer=Tokenizer()))
    folder = tmp_path / "merged"
    cli(
        "export", tmp_path / "run", folder, "--base", tmp_path / "base", "--cast", "bfloat16", "--max-shard-size", "1kB"
    )
    loaded, report = transformers.GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same(loaded.state_dict(), model.bfloat16().state_dict())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert "lm_head.weight" not in json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert (folder / "tokenizer.json").exists() and not (folder / "eval_result.json").exists()
    cli("export", folder, tmp_path / "again")
    assert (tmp_path / "again" / "config.json").read_bytes() == (folder / "config.json").read_bytes()


def test_only_files_that_would_be_replaced_or_clash_are_in_the_way(run, tmp_path):
    (folder := tmp_path / "models").mkdir()
    other = saved(folder / "other.pth", {"w": torch.ones(1)})
    assert exported(run, folder, "--cast", "bf16")["head.weight"].dtype == torch.bfloat16 and other.exists()
    assert "model.safetensors. Pass --force to replace" in cli("export", run, folder, status=2).err
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "write beside it" in cli("export", run, folder, status=2).err


def test_refusals_point_to_where_the_weights_are(tmp_path):
    frozen_run(run := tmp_path / "run")
    dest = tmp_path / "a.pth"
    assert f"export {run / 'output'}, which" in cli("export", run, dest, status=2).err
    assert "Or export" not in cli("export", run / "epoch_1", dest, status=2).err
    assert "local folder" in cli("export", run, dest, "--base", "distilbert/distilgpt2", status=2).err
    assert "epoch_2_trainer_state.pth" in cli("export", run, dest, "--key", "components", status=2).err
