"""Every private name of Ignite and mmengine that the adapters rely on. The other tests here hold their meaning."""

import re
from pathlib import Path

import pytest

import trainhooks.compat
from tests.compat.test_lightning import foreign_names
from tests.stacks import ignite_job, mmengine_job


def holders_in_ignite(folder):
    engine = ignite_job.Launch(None).engine
    return [(engine, "_dataloader_iter _event_handlers _fire_event _init_iter _setup_dataloader_iter")]


def holders_in_mmengine(folder):
    data = mmengine_job.loader("InfiniteSampler")
    runner = mmengine_job.Launch(folder, False, loop=mmengine_job.ITERATIONS, train_dataloader=data).train().runner
    loop = runner.train_loop
    return [
        (runner, "_randomness_cfg _resume _train_loop"),
        (runner.optim_wrapper, "_global_step _inner_count"),
        (loop, "_decide_current_val_interval _epoch _iter"),
        (loop.dataloader_iterator, "_iterator"),
        (loop.dataloader, "_get_iterator _iterator"),
        (loop.dataloader.sampler, "_indices_of_rank"),
    ]


@pytest.mark.parametrize(
    ("file", "holders"), [("ignite_engine.py", holders_in_ignite), ("mmengine_runner.py", holders_in_mmengine)]
)
def test_the_library_still_has_every_name_that_is_used(tmp_path, file, holders):
    listed = [(holder, name) for holder, names in holders(tmp_path) for name in names.split()]
    source = Path(trainhooks.compat.__file__).with_name(file).read_text()

    assert [name for holder, name in listed if not hasattr(holder, name)] == []
    assert {name for name in foreign_names(source) if re.fullmatch(r"_[a-z]\w*", name)} == {name for _, name in listed}
