"""A run folder as the tools see it: its catalogue, its outputs, and the metrics that rank it. No torch."""

from __future__ import annotations

import errno
from collections.abc import Sequence

from trainhooks import storage
from trainhooks.errors import MissingFileError, UsageError
from trainhooks.folder.catalogue import Catalogue, Record, scan
from trainhooks.folder.outputs import output_source
from trainhooks.folder.ownership import latest_rules, without_other_runs
from trainhooks.formats.manifest import MANIFEST_SUFFIX, Ranking
from trainhooks.journal.launches import LaunchLog, of_latest_run, read_launches
from trainhooks.wording import argument, either


def read_run(folder: str) -> Catalogue:
    kind = storage.kind(folder)
    inspect = either(python="tools.inspect()", shell="`trainhooks inspect`")
    if kind is None:
        if any(storage.kind(folder + ending) == "file" for ending in (MANIFEST_SUFFIX, ".pth", ".safetensors")):
            raise UsageError(
                f"{folder} is one checkpoint. Give its run folder, {storage.parent(folder)}, "
                f"or look into it with {inspect}."
            )
        raise MissingFileError(errno.ENOENT, f"There is no folder {folder}. Check the path.")
    if kind == "file":
        raise UsageError(f"{folder} is a file. Give a run folder, or look into the file with {inspect}.")
    return scan(folder)


def read_run_and_journal(folder: str) -> tuple[list[Record], list[LaunchLog]]:
    """The checkpoints and the launches of the folder's own run. Both are empty if it has none."""
    return without_other_runs(read_run(folder).records), of_latest_run(read_launches(folder))


def read_used_run(folder: str) -> tuple[list[Record], list[LaunchLog]]:
    records, launches = read_run_and_journal(folder)
    if not records and not launches:
        status = either(python="tools.status()", shell="`trainhooks status`")
        hint = f"If it is a folder of runs, {status} lists them."
        hint = f"It is an output of the run in {storage.parent(folder)}." if output_source(folder) else hint
        raise UsageError(f"{folder} holds no run. {hint}")
    return records, launches


def subfolders(folder: str) -> list[str]:
    """Their paths, without the hidden ones."""
    paths = [storage.join(folder, name) for name in storage.names(folder) if not name.startswith(".")]
    return [path for path in paths if storage.kind(path) == "folder"]


def is_weights_name(name: str) -> bool:
    """Whether a model folder's weights, or their index, may be called this."""
    return name.startswith(("model.", "pytorch_model."))


def check_choice(value: object, name: str, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise UsageError(f"{argument(name)} takes {' or '.join(map(repr, choices))}, not {value!r}.")


def choose_ranking(records: Sequence[Record], metric: str | None, rule: str | None, keep: int) -> Ranking:
    """Rank by ``metric`` and ``rule``. What is not given comes from the rules in the newest manifest."""
    stored = latest_rules(records).best
    known = sorted({key for item in records for key in item.checkpoint.metrics})
    offer = f"Its checkpoints have {', '.join(map(repr, known)) or 'no metrics'}."
    if metric is None:
        if not stored:
            raise UsageError(
                f"This run had no BestCheckpointHook. Pass {argument('metric')} and {argument('rule')}. {offer}"
            )
        # The first is the one behind output_best.
        metric = stored[0].metric_key
    elif metric not in known:
        raise UsageError(f"This run has no metric {metric!r}. {offer}")
    rule = rule or next((ranking.rule for ranking in stored if ranking.metric_key == metric), None)
    if rule is None:
        raise UsageError(
            f"The run does not say whether less or more is better for {metric!r}. "
            f"Pass {argument('rule', 'min')} or {argument('rule', 'max')}."
        )
    return Ranking(metric, rule, keep)
