import io
import shutil

import fsspec
import pytest
import torch
from torch import nn

import trainhooks
from tests.formats.samples import SAMPLES, assert_same, copy_of, expected, flip, run_script
from tests.weights.models import open_weights
from trainhooks import storage
from trainhooks.errors import DamageError, FormatError, MissingFileError
from trainhooks.folder.commit import commit
from trainhooks.folder.outputs import publish
from trainhooks.formats import huggingface, plain, safetensors_file
from trainhooks.formats.manifest import Manifest, Progress, StoredFile
from trainhooks.weights.reading import load_weights, read_checkpoint

PATHS = [
    "accelerate/state",
    "dcp/checkpoint",
    "ddp_compile/compile_of_ddp.pt",
    "ddp_compile/ddp_of_compile.pt",
    "hf_sharded_bin/model",
    "hf_sharded_safetensors/model",
    "legacy/model.pth",
    "lightning/last.ckpt",
    "mindspore/dtypes.ckpt",
    "mindspore/dtypes_crc.ckpt",
    "mindspore_steps/run",
    "mmengine/epoch_2.pth",
    "modelscope/epoch_2",
    "modelscope/epoch_2.pth",
    "modelscope/epoch_2_trainer_state.pth",
]
WEIGHTS = {"w": torch.arange(3.0)}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        torch.save(content, tmp_path / "saved.pt")
        return tmp_path / "saved.pt"

    return save


@pytest.mark.parametrize("read", [load_weights, open_weights])
@pytest.mark.parametrize("path", PATHS)
def test_each_tools_checkpoint_gives_its_weights_bit_for_bit(path, read):
    assert_same(read(SAMPLES / path), expected(path.split("/")[0]))


@pytest.mark.parametrize("path", PATHS)
def test_remote_paths_work_as_local_ones_do(path, tmp_path):
    tool, remote = path.split("/")[0], f"memory://{tmp_path.name}"
    memory = fsspec.filesystem("memory")
    memory.put(str(SAMPLES / tool), f"{remote}/{tool}", recursive=True)
    try:
        assert_same(load_weights(f"{remote}/{path}"), expected(tool))
    finally:
        memory.rm(remote, recursive=True)


@pytest.mark.parametrize("path", PATHS)
def test_weights_survive_their_files_being_overwritten_in_place(path, tmp_path):
    tool, rest = path.split("/")
    folder = copy_of(tool, tmp_path)
    weights = load_weights(folder / rest)
    for file in folder.rglob("*"):
        if file.is_file():
            file.write_bytes(bytes(file.stat().st_size))
    assert_same(weights, expected(tool))


@pytest.mark.parametrize("path", ["lightning/last.ckpt", "legacy/expected.safetensors", "mindspore/dtypes.ckpt"])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_the_content_decides_the_format_and_not_the_name(tmp_path, path, name):
    assert_same(load_weights(shutil.copy(SAMPLES / path, tmp_path / name)), expected(path.split("/")[0]))


def test_torchscript_needs_trust():
    with pytest.raises(FormatError, match="TorchScript.*trusted=True"):
        load_weights(SAMPLES / "torchscript/model.pt")
    assert_same(load_weights(SAMPLES / "torchscript/model.pt", trusted=True), expected("torchscript"))


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: {"model": model, "epoch": 1}])
def test_a_pickled_model_needs_trust(saved, wrap):
    model = nn.Linear(2, 2)
    path = saved(wrap(model))
    with pytest.raises(FormatError, match="Linear.*trusted=True"):
        load_weights(path)
    assert_same(load_weights(path, trusted=True), model.state_dict())


@pytest.mark.parametrize(
    "content",
    [
        {"model": WEIGHTS, "loss": {"scale": torch.ones(1)}, "steps": {"train": 3}},
        {"model_state_dict": WEIGHTS, "loss": torch.tensor(0.5), "rng": torch.ones(8)},
        {"state": {"model": WEIGHTS}},
        {"generator": WEIGHTS, "adam": {"state": {0: {"m": torch.ones(1)}}, "param_groups": []}},
        {"model": "resnet", "state_dict": WEIGHTS},
    ],
)
def test_nested_weights_are_found(saved, content):
    assert_same(load_weights(saved(content)), WEIGHTS)
    assert list(read_checkpoint(saved(content))) == list(content)


@pytest.mark.parametrize("keys", [("model", "state_dict"), ("teacher", "student"), ("model", "model_ema")])
def test_several_sets_of_weights_are_listed_and_none_is_guessed(saved, keys):
    with pytest.raises(FormatError, match=rf"\['{keys[0]}'\], \['{keys[1]}'\].*ckpt_state_dict_keys"):
        load_weights(saved({key: dict(WEIGHTS) for key in keys}))


def test_files_and_folders_without_weights_say_what_they_hold(saved, tmp_path):
    with pytest.raises(FormatError, match="no model weights.*param_groups"):
        load_weights(SAMPLES / "accelerate/state/optimizer.bin")
    loop = {}
    loop["model"] = loop
    with pytest.raises(FormatError, match="no model weights"):
        load_weights(saved(loop))
    with pytest.raises(MissingFileError, match=r"one of its files: saved\.pt"):
        load_weights(tmp_path)
    with pytest.raises(MissingFileError, match="typo"):
        load_weights(tmp_path / "typo")


def test_an_accelerate_folder_with_two_models_lists_them(tmp_path):
    folder = copy_of("accelerate/state", tmp_path)
    shutil.copy(folder / "model.safetensors", folder / "model_1.safetensors")
    with pytest.raises(FormatError, match="model.safetensors, model_1.safetensors"):
        load_weights(folder)


def test_ties_extra_state_and_module_versions_are_kept(saved):
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5))
    model[2].weight = model[0].weight
    weights = load_weights(saved({"model": model.state_dict(), "padding": torch.zeros(100_000)}))
    assert weights["2.weight"].data_ptr() == weights["0.weight"].data_ptr()
    assert weights._metadata == model.state_dict()._metadata
    assert list(load_weights(saved(WEIGHTS | {"a._extra_state": {"t": torch.ones(1)}}))) == ["w", "a._extra_state"]


@pytest.mark.parametrize(
    ("stored", "loaded"),
    [
        (["module.a.w", "module.b.w"], ["a.w", "b.w"]),
        (["module.module.w"], ["module.w"]),
        (["a._orig_mod.w", "b._checkpoint_wrapped_module.w"], ["a.w", "b.w"]),
        (["module.w", "head.w"], ["module.w", "head.w"]),
        (["module.w", "n_averaged"], ["module.w", "n_averaged"]),
        (["a.module.w"], ["a.module.w"]),
        (["_orig_mod.w", "w"], ["_orig_mod.w", "w"]),
    ],
)
def test_wrapper_names_go_and_a_real_child_called_module_stays(saved, stored, loaded):
    path = saved({key: torch.ones(1) for key in stored})
    assert (list(load_weights(path)), list(read_checkpoint(path))) == (loaded, stored)


def test_a_sibling_without_weights_shows_module_to_be_a_real_child(saved):
    model = nn.ModuleDict({"module": nn.Linear(1, 1), "activation": nn.ReLU()})
    assert list(load_weights(saved(model.state_dict()))) == ["module.weight", "module.bias"]


@pytest.mark.skipif(not safetensors_file._CAN_READ_UNMAPPED, reason="this safetensors holds a mapped shard as well")
def test_loading_takes_about_one_models_worth_of_memory(tmp_path):
    weights = {f"layer{number}": torch.ones(2 << 20) for number in range(12)}
    huggingface.write_folder(str(tmp_path / "shards"), weights, 32 << 20)
    torch.save(weights, tmp_path / "model.pt")
    script = """
        from trainhooks.weights.reading import load_weights

        kept = []
        for path in sys.argv[1:]:
            before = memory("VmRSS")
            kept.append(load_weights(path))
            print((memory("VmHWM") - before) / sum(tensor.nbytes for tensor in kept[-1].values()))
    """
    assert max(map(float, run_script(script, tmp_path / "shards", tmp_path / "model.pt"))) < 1.3


def as_bytes(content):
    stream = io.BytesIO()
    torch.save(plain.encode(content, "state"), stream)
    return stream.getvalue()


def commit_epoch(folder, epoch, model_files=None, skipped=0):
    weights = {"module.w": torch.tensor([float(epoch)]), "module._extra_state": b"extra"}
    files = [("model", *item) for item in (model_files or {".pth": as_bytes(weights)}).items()]
    files.append(("trainer_state", "_trainer_state.pth", as_bytes({"epoch": epoch})))

    def write(prefix):
        stored = tuple(StoredFile(role, end, storage.write_bytes(prefix + end, data)) for role, end, data in files)
        return Manifest(Progress(epoch, epoch), epoch_end=True, skipped=skipped, files=stored)

    return commit(str(folder / f"epoch_{epoch}"), [suffix for _, suffix, _ in files], write)


@pytest.mark.parametrize("name", ["", "epoch_10", "epoch_10.pth", "epoch_10_trainer_state.pth", "epoch_10.json"])
def test_our_own_checkpoints_are_found_by_any_name_and_keep_their_keys(tmp_path, name):
    commit_epoch(tmp_path, 9)
    commit_epoch(tmp_path, 10)
    assert load_weights(tmp_path / name) == {"module.w": 10, "module._extra_state": b"extra"}
    assert read_checkpoint(tmp_path / "epoch_9_trainer_state.pth") == {"epoch": 9}


def test_a_run_folder_means_its_newest_good_checkpoint_and_is_left_alone(tmp_path, caplog):
    commit_epoch(tmp_path, 1, skipped=4)
    commit_epoch(tmp_path, 2)
    flip(tmp_path / "epoch_2.pth", 100)
    before = sorted(tmp_path.iterdir())
    assert load_weights(tmp_path)["module.w"] == 1
    assert "epoch_2.pth fails its checksum" in caplog.text
    assert "epoch_1 is partial" in caplog.text
    assert sorted(tmp_path.iterdir()) == before
    with pytest.raises(DamageError, match="checksum"):
        load_weights(tmp_path / "epoch_2")
    flip(tmp_path / "epoch_1.pth", 100)
    with pytest.raises(DamageError, match="Every checkpoint"):
        load_weights(tmp_path)


@pytest.mark.parametrize("name", ["output", "output/pytorch_model.bin"])
def test_an_output_is_checked_against_its_record(tmp_path, name):
    checkpoint = commit_epoch(tmp_path, 1)
    data = (tmp_path / "epoch_1.pth").read_bytes()
    publish(str(tmp_path / "output"), checkpoint, {}, "pytorch_model.bin", lambda to: storage.write_bytes(to, data))
    assert load_weights(tmp_path / name) == load_weights(tmp_path)
    flip(tmp_path / "output/pytorch_model.bin", 100)
    with pytest.raises(DamageError, match="checksum"):
        load_weights(tmp_path / name)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("read", [load_weights, open_weights])
def test_our_sharded_checkpoints_give_whole_tensors(tmp_path, read):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    trainhooks.ShardedProcessor().save_checkpoints(trainhooks.TrainingState(model), tmp_path / "epoch_1")
    assert_same(read(tmp_path / "epoch_1"), model.state_dict())
