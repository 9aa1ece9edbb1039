"""Every private name of Lightning that the adapter relies on. The tests in tests/integrations hold their meaning."""

import ast
import re
from pathlib import Path

import pytest
from lightning.fabric.utilities import seed
from lightning.pytorch import loops, strategies
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector import result
from lightning.pytorch.utilities import CombinedLoader
from torchmetrics import SumMetric

import trainhooks
from tests.integrations.lightning_job import quiet_trainer

TRAINER = quiet_trainer()
PRIVATE = [
    (TRAINER, "_run_stage _run_sanity_check _detect_anomaly"),
    (TRAINER, "_accelerator_connector _checkpoint_connector _logger_connector _signal_connector"),
    (TRAINER._checkpoint_connector, "_loaded_checkpoint"),
    (TRAINER._logger_connector, "_callback_metrics _first_loop_iter"),
    (TRAINER._signal_connector, "_original_handlers"),
    (TRAINER.fit_loop, "_combined_loader _data_fetcher _last_train_dl_reload_epoch _load_combined_loader_states"),
    (TRAINER.fit_loop.epoch_loop, "_batches_that_stepped _num_ready_batches_reached _results _should_accumulate"),
    (TRAINER.fit_loop.epoch_loop, "_should_check_val_fx"),
    (TRAINER.fit_loop.epoch_loop.val_loop, "_combined_loader"),
    (CombinedLoader([]), "_flattened _spec"),
    (SumMetric(), "_computed _update_count"),
    (call, "_call_callbacks_state_dict _call_callbacks_load_state_dict _call_lightning_module_hook"),
    (call, "_call_callbacks_on_save_checkpoint _call_callbacks_on_load_checkpoint"),
    (loops.fetchers, "_PrefetchDataFetcher"),
    (loops.loop, "_Loop"),
    (loops.progress, "_BaseProgress"),
    (result, "_Metadata _ResultMetric _Sync"),
    (seed, "_collect_rng_states _set_rng_states"),
    (strategies.launchers, "_SubprocessScriptLauncher"),
]


@pytest.mark.parametrize(("holder", "names"), PRIVATE, ids=[names.split()[0] for _, names in PRIVATE])
def test_lightning_still_has(holder, names):
    assert [name for name in names.split() if not hasattr(holder, name)] == []


def foreign_names(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.Constant(value=str(name)):
                yield name


def test_the_list_is_complete():
    files = Path(trainhooks.__file__).parent.glob("*/lightning/*.py")
    used = {name for file in files for name in foreign_names(file.read_text()) if re.fullmatch(r"_[A-Za-z]\w*", name)}
    assert used == {name for _, names in PRIVATE for name in names.split()}
