"""``trainhooks train``: run ``EpochTrainer`` from Hydra configs."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import sys
from typing import Any

from trainhooks.cli import console
from trainhooks.errors import TrainhooksError, UsageError
from trainhooks.wording import printable_lines

_EXAMPLES = """\
groups (the first option is the default):
  model=digits    data=digits    optimizer=adamw|sgd    scheduler=exponential|cosine|step|plateau|none
  processor=default|safetensors|sharded|peft    hooks=default|'[checkpoint,best,load,preemption]'

examples:
  trainhooks train                                    train on the digits, in runs/default
  trainhooks train run_dir=runs/a seed=1 trainer.max_epochs=20
  trainhooks train hooks.checkpoint.every_steps=100 hooks.checkpoint.keep_last=2 '~hooks.best'
  trainhooks train run_dir=runs/b hooks.load.resume_from=runs/a hooks.load.load_all_state=false
  trainhooks train run_dir=runs/c model._target_=mine.Net +model.width=64 data._target_=mine.load
  trainhooks train --config-dir conf --config-name experiment
  trainhooks train --multirun run_dir=runs/sweep seed=0,1 optimizer.lr=1e-2,1e-3
  trainhooks train --cfg job                          show every setting
  torchrun --nproc-per-node 2 -m trainhooks train

exit status: 0 done, 75 preempted (run the same command again), 2 bad usage or config, 1 another error
"""


def main(argv: list[str]) -> int:
    try:
        _train(_parser().parse_intermixed_args(argv))
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            raise
        return stop.code or 0
    except Exception as error:
        if os.environ.get("TRAINHOOKS_DEBUG") or not isinstance(error, TrainhooksError):
            _make_next_traceback_printable()
            raise
        console.note(f"trainhooks train: {error}")
        return 2 if isinstance(error, UsageError) else 1
    finally:
        distributed = sys.modules.get("torch.distributed")
        if distributed is not None and distributed.is_available() and distributed.is_initialized():
            distributed.destroy_process_group()
    return 0


def _make_next_traceback_printable() -> None:
    """An error from the user's own code may quote a value of the config."""
    show = sys.excepthook

    def show_printable(*error: Any) -> None:
        sys.excepthook = show
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            show(*error)
        sys.stderr.write(printable_lines(shown.getvalue()))

    sys.excepthook = show_printable


def _train(options: argparse.Namespace) -> None:
    # Imported late, so that --help waits for neither Hydra nor torch.
    from trainhooks.config.launch import launch

    flags = [f"--{name}" for name in ("multirun", "resolve") if getattr(options, name)]
    flags += [f"--{name}={value}" for name in ("cfg", "info") if (value := getattr(options, name))]
    launch(options.overrides, flags, options.config_dir, options.config_name)


def _parser() -> argparse.ArgumentParser:
    parser = console.PrintableParser(
        prog="trainhooks train",
        description="Train from Hydra configs. Run the same command again to resume.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="OVERRIDE", help="key=value to change, +key=value to add, '~key' to remove")
    add("-m", "--multirun", action="store_true", help="run each combination of key=a,b in a folder of its own")
    add("-cd", "--config-dir", metavar="FOLDER", help="your own configs, which come before the shipped ones")
    add("-cn", "--config-name", metavar="NAME", default="trainhooks", help="the config to start from")
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="show the config instead of training")
    add("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    add("--info", choices=["defaults", "defaults-tree", "plugins", "searchpath"], help="show what Hydra found")
    return parser
