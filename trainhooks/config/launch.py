"""Run Hydra on the shipped configs and the user's, and turn its failures into short errors."""

from __future__ import annotations

import codecs
import contextlib
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from types import FrameType

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from trainhooks.compat.hydra_composition import watching
from trainhooks.config.console import printable_messages, printable_yaml
from trainhooks.config.hooks import build_hooks
from trainhooks.config.limits import MAX_DEPTH, TOO_DEEP, Limits
from trainhooks.config.targets import closest, describe, plain
from trainhooks.errors import TrainhooksError, UsageError
from trainhooks.hooks.preemption import PreemptionHook

log = logging.getLogger(__name__)

_HIDDEN_HEADER = re.compile(codecs.BOM_UTF8 + rb"\s*#\s*@package")
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class _Stopped(Exception):
    """Carries a preempted job's exit status back from the process that a launcher started for it."""


class _Failed(Exception):
    """Carries a job's error back from such a process, so that it is not taken for a fault of the config."""


def launch(overrides: Sequence[str], flags: Sequence[str], config_dir: str | None, config_name: str) -> None:
    """``flags`` are Hydra's own. A preemption raises ``SystemExit``."""
    typed = [_parsed(text) for text in overrides]
    swept = [item.get_key_element().lstrip("+~") for item in typed if item.is_sweep_override()]
    launcher = os.getpid(), os.uname().nodename
    failures: list[Exception] = []

    def job(cfg: DictConfig) -> None:
        if (os.getpid(), os.uname().nodename) != launcher:
            _run_in_own_process(cfg, swept)
        # A sweep goes on after a failure, unless that may have left its ranks out of step.
        elif not failures or os.environ.get("WORLD_SIZE", "1") == "1":
            try:
                _run_job(cfg, swept)
            except Exception as error:
                # Hydra must not see the error: it would print the whole command line with it, secrets included.
                failures.append(error)
                if HydraConfig.get().mode == RunMode.MULTIRUN:
                    log.error("Member %s of the sweep failed: %s", HydraConfig.get().job.num, error)

    first = shipped = str(resources.files("trainhooks.configs"))
    if config_dir is not None:
        # Hydra looks in --config-dir last, where a shipped file would hide the user's. So the two change places.
        first, flags = _checked_folder(config_dir), [*flags, f"--config-dir={shipped}"]
    arguments = [*(str(item.input_line) for item in typed), *flags]
    output = printable_yaml() if any(flag.startswith("--cfg") for flag in flags) else contextlib.nullcontext()
    with _as_program(arguments), watching(Limits), printable_messages(), output:
        try:
            hydra.main(config_path=first, config_name=config_name, version_base="1.3")(job)()
        except _Stopped as stop:
            raise SystemExit(stop.args[0]) from None
        except _Failed as error:
            failures.append(error.args[0])
        except TrainhooksError:
            raise
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
            raise UsageError(_composition_problem(error, first)) from None
    if failures:
        raise failures[0]


def _run_job(cfg: DictConfig, swept: Sequence[str]) -> None:
    from trainhooks.config.job import build_trainer

    if (working_folder := HydraConfig.get().runtime.cwd) not in sys.path:
        sys.path.insert(0, working_folder)
    if os.environ.get("RANK", "0") != "0":
        logging.getLogger().setLevel(logging.WARNING)
    plain(cfg)
    hooks = build_hooks({"hooks": cfg.get("hooks")})
    for hook in hooks.values():
        if isinstance(hook, PreemptionHook):
            _exit_between_runs(hook)
    build_trainer(cfg, hooks, swept).fit()


def _run_in_own_process(cfg: DictConfig, swept: Sequence[str]) -> None:
    """A launcher such as submitit brings back an exception, but neither an exit status nor a traceback."""
    try:
        with printable_messages():
            _run_job(cfg, swept)
    except SystemExit as stop:
        # submitit requeues a job by exiting with -1 under SLURM and 144 locally, so those exits pass through.
        if isinstance(stop.code, int) and stop.code not in (-1, 144):
            raise _Stopped(stop.code) from None
        raise
    except TrainhooksError:
        raise
    except Exception as error:
        raise _Failed(RuntimeError(f"A job of the sweep failed:\n{traceback.format_exc()}")) from error


def _exit_between_runs(hook: PreemptionHook) -> None:
    """While a job is being built, or between a sweep's members, there is nothing to save: only the status matters."""
    process = os.getpid()

    def leave(number: int, frame: FrameType | None) -> None:
        if os.getpid() != process:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        # The hook passes on a signal that it has already served, with no frame. That needs no second exit.
        elif frame is not None:
            raise SystemExit(hook.exit_code)

    with contextlib.suppress(ValueError):  # Only the main thread may set handlers. The hook warns of that.
        for number in set(hook.signals) & set(_STOP_SIGNALS):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, leave)


@contextlib.contextmanager
def _as_program(arguments: list[str]) -> Iterator[None]:
    """Hydra reads ``sys.argv``, and prints errors itself and exits unless it is told otherwise."""
    argv, full_error, hydra_config = sys.argv, os.environ.get("HYDRA_FULL_ERROR"), HydraConfig.instance().cfg
    untouched = [number for number in _STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = [*argv[:1], *arguments], "1"
    try:
        yield
    finally:
        sys.argv, HydraConfig.instance().cfg = argv, hydra_config
        os.environ.pop("HYDRA_FULL_ERROR", None)
        os.environ.update({} if full_error is None else {"HYDRA_FULL_ERROR": full_error})
        for number in untouched:
            if signal.getsignal(number) != signal.SIG_DFL:
                signal.signal(number, signal.SIG_DFL)


def _parsed(text: str) -> Override:
    """Hydra's grammar refuses many a path: one with ``~``, ``=`` or an accent. Those are quoted for it."""
    key, _, value = text.partition("=")
    if key.count(".") >= MAX_DEPTH:
        raise UsageError(f"The override that starts with {key[:40]!r} {TOO_DEEP}")
    spellings = [text]
    if value and not set(value) & set("'\",[]{}\\"):
        spellings.append(f"{key}='{os.path.expanduser(value)}'")
    problems = []
    for spelling in spellings:
        try:
            return OverridesParser.create().parse_overrides([spelling])[0]
        except RecursionError:
            raise UsageError(f"The override {key!r} {TOO_DEEP}") from None
        except HydraException as error:
            problems.append(str(error).splitlines()[0])
    raise UsageError(
        f"Cannot read the override {key!r} ({problems[0]}). Write key=value, +key=value to add or '~key' to remove, "
        "and quote an unusual value twice: \"key='value'\"."
    )


def _checked_folder(config_dir: str) -> str:
    folder = Path(os.path.abspath(os.path.expanduser(config_dir)))
    if not folder.is_dir():
        raise UsageError(f"--config-dir {folder} is not a folder.")
    for path, text in _config_files(str(folder)):
        if _HIDDEN_HEADER.match(text):
            raise UsageError(
                f"{path} starts with a byte-order mark, behind which Hydra would overlook its `# @package` line. "
                "Save it as UTF-8 without BOM."
            )
    return str(folder)


def _config_files(folder: str) -> Iterator[tuple[Path, bytes]]:
    """The starts of the YAML files, no deeper than config groups go: the folder may be a whole project."""
    for depth in range(3):
        for path in Path(folder).glob("*/" * depth + "*.yaml"):
            with contextlib.suppress(OSError), path.open("rb") as file:
                yield path, file.read(1 << 20)


def _composition_problem(error: Exception, folder: str) -> str:
    cause = error.__cause__
    if isinstance(error, UnicodeDecodeError):
        files = (path for path, text in _config_files(folder) if error.object[:512] in text)
        return f"{next(files, 'A config file')} is not UTF-8 ({error.reason} at byte {error.start}). Save it as UTF-8."
    if isinstance(error, OmegaConfBaseException):
        return describe(error)
    if isinstance(error, yaml.YAMLError):
        return "A config file is not valid YAML: " + " ".join(str(error).split())
    text = " ".join(str(error).partition("Config search path:")[0].split())
    if isinstance(cause, OmegaConfBaseException):
        if text.startswith("Could not override") and isinstance(cause.parent_node, Mapping):
            key = text.split("'")[1]
            hint = closest(cause.key, (name for name in cause.parent_node if name != "_target_"))
            return " ".join(f"The config has no {key}. {hint} To add it, write +{key}=...".split())
        return f"{text}: {describe(cause)}"
    return text
