import copy
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import trainhooks as th
from tests.training import Job, StopAt, assert_same, contents, flip_bit, names

PROCESSORS = [th.CheckpointProcessor, th.SafetensorsProcessor, th.ShardedProcessor]


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def trained(seed=0):
    job = Job(None, seed)
    job.step()
    job.scheduler.step()
    return job


def everything(job):
    return job.weights, copy.deepcopy(job.optimizer.state_dict()), job.scheduler.state_dict()


@pytest.mark.parametrize("name", ["loss1.5e-05", "v1.2-final", "a.pth.b"])
@pytest.mark.parametrize("ending", ["", ".pth", "_trainer_state.pth", ".json", "folder"])
def test_checkpoint_is_named_by_its_prefix_either_file_its_manifest_or_its_folder(tmp_path, name, ending):
    processor, saved, loaded = th.CheckpointProcessor(), trained(), trained(1)
    state = th.TrainingState(saved.model, saved.optimizer, saved.scheduler, progress=th.Progress(3, 30))
    processor.save_checkpoints(state, tmp_path / name)
    assert set(contents(tmp_path)) == {f"{name}.pth", f"{name}_trainer_state.pth", f"{name}.json"}
    state = loaded.state
    report = processor.load_checkpoints(tmp_path if ending == "folder" else tmp_path / (name + ending), state)
    assert (report.path, state.progress) == (str(tmp_path / name), th.Progress(3, 30))
    assert_same(everything(loaded), everything(saved))


def test_files_open_safely_without_trainhooks(tmp_path):
    box = Box({"numpy": np.arange(3), "scalar": np.float32(1), "config": OmegaConf.create({"a": [1]})})
    Job(tmp_path).train(1, components={"box": box}, config=OmegaConf.create({"b": 1}), scores=[np.float32(0.5)])
    code = """if True:
        import sys, zipfile, torch
        model, state = (torch.load(path, weights_only=True) for path in sys.argv[1:])
        assert all(zipfile.ZipFile(path).testzip() is None for path in sys.argv[1:]) and "trainhooks" not in sys.modules
        print(len(model), len(state["optimizer"]["state"]), state["lr_scheduler"]["last_epoch"], state["meta"]["epoch"])
    """
    paths = [tmp_path / "epoch_1.pth", tmp_path / "epoch_1_trainer_state.pth"]
    assert subprocess.check_output([sys.executable, "-c", code, *paths], text=True).split() == ["9", "6", "1", "1"]


@pytest.mark.parametrize("processor", PROCESSORS)
def test_tied_weights_survive(tmp_path, processor):
    def tied():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model

    saved, loaded = tied(), tied()
    with th.Run(tmp_path, model=saved, processor=processor()) as run:
        run.save()
    processor().load_checkpoints(tmp_path, th.TrainingState(loaded))
    assert loaded[1].weight is loaded[0].weight
    assert_same(loaded.state_dict(), saved.state_dict())
    output = th.load_weights(tmp_path / "output")
    assert output["0.weight"].data_ptr() == output["1.weight"].data_ptr()


def test_processor_may_change_between_launches(tmp_path):
    for processor, stop in zip([*PROCESSORS, th.SafetensorsProcessor], (1, 2, 4, None), strict=True):
        job = Job(tmp_path / "b").train(2, [th.CheckpointHook(keep_last=1), StopAt(stop)], processor=processor())
    assert_same(job.weights, Job(tmp_path / "a").train(2).weights)
    assert not (tmp_path / "b/output/pytorch_model.bin").exists()
    assert_same(dict(th.load_weights(tmp_path / "b/output")), job.weights)


@pytest.mark.parametrize("manifests", [True, False])
def test_mismatched_pair_is_an_error(tmp_path, manifests):
    Job(tmp_path).train(2)
    shutil.copyfile(tmp_path / "epoch_1_trainer_state.pth", tmp_path / "epoch_2_trainer_state.pth")
    for path in [] if manifests else tmp_path.glob("*.json"):
        path.unlink()
    with pytest.raises(th.TrainhooksError, match="another checkpoint|another file|different saves"):
        th.CheckpointProcessor().load_checkpoints(tmp_path / "epoch_2", trained().state)
    assert "optimizer" in th.CheckpointProcessor().load_checkpoints(tmp_path / "epoch_1", trained().state).restored


@pytest.mark.parametrize("manifests", [True, False])
def test_missing_trainer_state_is_an_error_only_when_all_state_is_asked_for(tmp_path, manifests):
    saved, loaded = Job(tmp_path).train(1), trained(1)
    (tmp_path / "epoch_1_trainer_state.pth").unlink()
    if not manifests:
        (tmp_path / "epoch_1.json").unlink()
    before = everything(loaded)
    with pytest.raises(th.FormatError, match="epoch_1_trainer_state.pth"):
        th.CheckpointProcessor().load_checkpoints(tmp_path / "epoch_1", loaded.state)
    th.CheckpointProcessor().load_checkpoints(tmp_path / "epoch_1", loaded.state, load_all_state=False)
    assert_same(everything(loaded), (saved.weights, *before[1:]))


def test_strict_refuses_what_only_one_side_has_and_lenient_reports_it(tmp_path):
    processor, saved, loaded = th.CheckpointProcessor(), nn.ModuleDict(), nn.ModuleDict()
    saved.update({"both": nn.Linear(1, 1), "old": nn.Linear(1, 1)})
    loaded.update({"both": nn.Linear(1, 1), "new": nn.Linear(1, 1)})
    processor.save_checkpoints(th.TrainingState(saved, components={"ema": Box()}), tmp_path / "a")
    with pytest.raises(th.MismatchError, match="new"):
        processor.load_checkpoints(tmp_path, th.TrainingState(loaded))
    with pytest.raises(th.MismatchError, match=r"nothing takes the stored components\['ema'\]"):
        processor.load_checkpoints(tmp_path, th.TrainingState(saved))
    report = processor.load_checkpoints(tmp_path, th.TrainingState(loaded), strict=False)
    assert_same(loaded.both.state_dict(), saved.both.state_dict())
    assert [word in " ".join(report.caveats) for word in ("old", "new", "ema")] == [True] * 3


class Refusing(Box):
    def load_state_dict(self, state):
        raise RuntimeError("not today")


@pytest.mark.parametrize("fault", ["shape", "groups", "kind", "component", "damage"])
def test_refused_load_leaves_everything_as_it_was(tmp_path, fault):
    saved, loaded, first = trained(), trained(1), Box(torch.zeros(2))
    components = {"first": Box(torch.ones(2)), "second": Box()}
    th.CheckpointProcessor().save_checkpoints(
        th.TrainingState(saved.model, saved.optimizer, saved.scheduler, components=components), tmp_path / "a"
    )
    loaded.scheduler.step()
    if fault == "shape":
        loaded.model.head.bias.data = torch.zeros(3)
    elif fault == "groups":
        loaded.optimizer = torch.optim.AdamW(loaded.model.head.parameters())
    elif fault == "kind":
        loaded.optimizer = torch.optim.SGD(loaded.model.parameters(), 0.1, momentum=0.9)
    elif fault == "damage":
        flip_bit(tmp_path / "a_trainer_state.pth")
    components = {"first": first, "second": Refusing() if fault == "component" else Box()}
    state = th.TrainingState(loaded.model, loaded.optimizer, loaded.scheduler, components=components)
    before = everything(loaded), torch.get_rng_state(), torch.zeros(2)
    with pytest.raises(th.TrainhooksError):
        th.CheckpointProcessor().load_checkpoints(tmp_path / "a", state)
    assert_same((everything(loaded), torch.get_rng_state(), first.value), before)


def test_float32_moments_of_bfloat16_weights_keep_every_bit(tmp_path):
    def state():
        model = nn.Linear(2, 2).bfloat16()
        return th.TrainingState(model, torch.optim.SGD(model.parameters(), 0.1))

    saved, loaded, master = state(), state(), torch.rand(2, 2)
    saved.optimizer.state[saved.model.weight]["master"] = master
    th.CheckpointProcessor().save_checkpoints(saved, tmp_path / "a")
    th.CheckpointProcessor().load_checkpoints(tmp_path / "a", loaded)
    assert_same(loaded.optimizer.state[loaded.model.weight]["master"], master)


def test_unsafe_state_is_refused_by_its_path_at_the_start(tmp_path):
    run = Job(tmp_path).open(components={"meter": Box({"history": [1, object()]})})
    with pytest.raises(th.UsageError, match=r"components\['meter'\]\['value'\]\['history'\]\[1\]"), run:
        pytest.fail("The block must not be entered.")


def test_unsafe_state_that_appears_with_the_first_step_is_refused_then(tmp_path):
    box = Box()
    with pytest.raises(th.UsageError, match="builtins.object"), Job(tmp_path).open(components={"box": box}) as run:
        box.value = object()
        run.step_end()


def test_extra_state_round_trips_and_safetensors_refuses_it_at_the_start(tmp_path):
    class Tagged(nn.Linear):
        tag = None

        def get_extra_state(self):
            return {"tag": self.tag}

        def set_extra_state(self, state):
            self.tag = state["tag"]

    saved, loaded = Tagged(1, 1), Tagged(1, 1)
    saved.tag = np.arange(2)
    for index, processor in enumerate((th.CheckpointProcessor(), th.ShardedProcessor())):
        loaded.tag = None
        processor.load_checkpoints(
            processor.save_checkpoints(th.TrainingState(saved), tmp_path / str(index)), th.TrainingState(loaded)
        )
        assert loaded.tag.tolist() == [0, 1]
    with pytest.raises(th.UsageError, match="_extra_state"):
        th.Run(tmp_path, model=saved, processor=th.SafetensorsProcessor()).__enter__()


def test_lazy_model_resumes(tmp_path):
    def launch():
        model = nn.LazyLinear(2)
        with th.Run(tmp_path, model=model, optimizer=torch.optim.Adam(model.parameters())) as run:
            for _ in run.epochs(1):
                model(torch.ones(3))
        return model.state_dict()

    assert_same(launch(), launch())


def test_subclass_that_writes_one_file_inherits_the_rest(tmp_path):
    class Npz(th.CheckpointProcessor):
        model_suffix = ".npz"

        def save_model_state(self, state_dict, file):
            np.savez(file, **{name: value.numpy() for name, value in state_dict.items()})

        def load_model_state(self, file):
            return {name: torch.from_numpy(value) for name, value in np.load(file).items()}

    expected = Job(tmp_path).train(3, [th.CheckpointHook(keep_last=2)], processor=Npz()).weights
    assert sorted(path.name for path in tmp_path.rglob("*.npz")) == ["epoch_2.npz", "epoch_3.npz", "model.npz"]
    flip_bit(tmp_path / "epoch_3.npz")
    job = Job(tmp_path, seed=1).train(3, processor=Npz())
    assert job.run.resumed_from == str(tmp_path / "epoch_2")
    assert_same(job.weights, expected)


def test_run_goes_through_every_strategy(tmp_path):
    strategies = {name for name in vars(th.CheckpointProcessor) if name[0] != "_"}
    strategies = {name for name in strategies if callable(getattr(th.CheckpointProcessor, name))}
    called = set()

    def spy(name):
        return lambda *args, **kwargs: (called.add(name), getattr(th.CheckpointProcessor, name)(*args, **kwargs))[1]

    processor = type("Spy", (th.CheckpointProcessor,), {name: spy(name) for name in strategies})(skip_frozen=True)
    for epochs in (1, 2):
        hooks = [th.CheckpointHook(keep_last=1), th.LoadCheckpointHook(model_weight_initializer=lambda model: None)]
        Job(tmp_path).train(epochs, hooks, processor=processor)
    assert called == strategies and len(strategies) == 13


def test_link_prepare_and_remove_need_no_run(tmp_path):
    processor, job = th.CheckpointProcessor(), trained()
    state = th.TrainingState(job.model, config={"lr": 1})
    processor.save_checkpoints(state, tmp_path / "run/last")
    processor.prepare_output(state, tmp_path / "export")
    processor.link(tmp_path / "run", tmp_path / "export")
    (tmp_path / "run/last.txt").write_text("mine")
    with pytest.raises(th.StorageError, match="names no checkpoint"):
        processor.remove_checkpoints(tmp_path / "run")
    processor.remove_checkpoints(tmp_path / "run/last.pth")
    assert list(contents(tmp_path / "run")) == ["last.txt"]
    assert json.loads((tmp_path / "export/configuration.json").read_text()) == {"lr": 1}
    assert_same(dict(th.load_weights(tmp_path / "export")), job.weights)


def test_file_that_is_not_ours_is_never_replaced(tmp_path):
    (tmp_path / "mine.pth").write_text("mine")
    with pytest.raises(th.UsageError, match="mine.pth exists"):
        th.CheckpointProcessor().save_checkpoints(trained().state, tmp_path / "mine")
    (tmp_path / "epoch_1.pth").write_text("mine")
    Job(tmp_path).train(1)
    assert names(tmp_path) == ["epoch_1-1"]
    assert (tmp_path / "mine.pth").read_text() == (tmp_path / "epoch_1.pth").read_text() == "mine"


def test_output_that_is_not_ours_is_refused_at_the_start(tmp_path):
    (tmp_path / "output").mkdir()
    (tmp_path / "output/pytorch_model.bin").write_text("mine")
    with pytest.raises(th.UsageError, match="pytorch_model.bin, which trainhooks did not write"):
        Job(tmp_path).open().__enter__()
    assert contents(tmp_path) == {"output/pytorch_model.bin": b"mine"}


@pytest.mark.parametrize("processor", PROCESSORS)
def test_transformers_opens_the_output_with_its_tokenizer(tmp_path, processor):
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    config = GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")))
    tokenizer.chat_template = {"default": "{{ 1 }}", "tools": "{{ 2 }}"}
    with th.Run(tmp_path, model=model, processor=processor(tokenizer=tokenizer)) as run:
        run.save()
    opened = AutoModelForCausalLM.from_pretrained(tmp_path / "output")
    assert_same(opened.state_dict(), model.state_dict())
    assert opened.lm_head.weight is opened.transformer.wte.weight
    assert AutoTokenizer.from_pretrained(tmp_path / "output").encode("b") == [1]
    assert model.config.architectures is None
