"""A job whose every save has a number, in its weights and in its trainer state, and the invariant in those terms."""

import json

import torch

import trainhooks as th
from trainhooks import storage
from trainhooks.folder import outputs
from trainhooks.folder.catalogue import read_record
from trainhooks.folder.verify import verify
from trainhooks.formats import detect

PROCESSORS = {"plain": th.CheckpointProcessor, "safetensors": th.SafetensorsProcessor, "sharded": th.ShardedProcessor}
NOTES = "epoch_1_notes.txt"


class Stamped(th.Hook):
    """``reported`` is the number of the latest save that the user was told of, by ``after_save`` or by a resume."""

    def __init__(self, directory, processor="plain", *, background=False, **periodic):
        self.directory, self.model = str(directory), torch.nn.Linear(2, 2)
        self.reported = 0
        self.stamp(0)
        hooks = [self, th.CheckpointHook(**{"keep_last": 1, **periodic})]
        self.run = th.Run(
            directory, model=self.model, hooks=hooks, processor=PROCESSORS[processor](), background=background
        )

    def stamp(self, number):
        self.number = number
        for parameter in self.model.parameters():
            parameter.data.fill_(number)

    def state_dict(self):
        return {"number": self.number}

    def load_state_dict(self, state):
        self.number = state["number"]

    def after_load(self, context):
        self.reported = self.number

    def after_save(self, context, checkpoint):
        self.reported = self.number

    def save(self, *, again=False):
        """End an epoch, or save the last one's name ``again``."""
        self.stamp(self.number + 1)
        self.run.save() if again else self.run.epoch_end({"number": self.number})
        self.run.wait()

    def live(self, *saves):
        """One launch, which makes each save of ``saves``: "new" or "again"."""
        with self.run:
            for kind in saves:
                self.save(again=kind == "again")
        return self


def number_in(weights):
    (number,) = {value for tensor in weights.values() for value in tensor.flatten().tolist()}
    return number


def output_number(directory):
    """The number of the weights in ``output/``, if there are any. Every file there must be whole."""
    folder, number = storage.join(directory, "output"), None
    for name in storage.names(folder):
        path = storage.join(folder, name)
        if name.endswith(".json"):
            json.loads(storage.read_bytes(path, 1 << 20))
        elif not name.startswith("."):
            with storage.open_file(path) as file:
                number = number_in(detect.read_file(file, path))
    return number


def files_below(folder):
    for name in storage.names(folder):
        path = storage.join(folder, name)
        if storage.kind(path) == "folder":
            yield from (f"{name}/{inner}" for inner in files_below(path))
        else:
            yield name


def resume_and_check(directory, processor, *, damaged=None):
    """Start the job again on what a crash left, check the invariant, and return the number that it resumed."""
    directory = str(directory)
    output_number(directory)
    outputs.verify_output(storage.join(directory, "output"))
    for checkpoint in th.list_checkpoints(directory):
        if checkpoint.name != damaged:
            verify(read_record(checkpoint.path))
    job = Stamped(directory, processor).live()
    assert number_in(job.model.state_dict()) == job.number, "the model and the trainer state are of different saves"
    kept, expected = th.list_checkpoints(directory), set()
    assert len(kept) == bool(job.number)
    for checkpoint in kept:
        assert checkpoint.name == f"epoch_{checkpoint.progress.epoch}"
        assert output_number(directory) == job.number, "the output is out of date"
        assert outputs.verify_output(storage.join(directory, "output"))
        result = storage.read_bytes(storage.join(directory, "output", outputs.RESULT_NAME), 1 << 20)
        assert json.loads(result) == checkpoint.metrics
        weights = outputs.weights_name(PROCESSORS[processor].model_suffix)
        files = read_record(checkpoint.path).manifest.files
        expected = {checkpoint.name + ".json", *(checkpoint.name + file.suffix for file in files)}
        expected |= {
            f"output/{name}" for name in (weights, ".trainhooks.json", "configuration.json", "eval_result.json")
        }
    found = {
        name
        for name in files_below(directory)
        if not name.startswith(("damaged/", "set_aside/", "journal/")) or name.endswith("-tmp")
    }
    assert found - {NOTES} == expected, f"debris or gaps: {found ^ expected}"
    return job.number
