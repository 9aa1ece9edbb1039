"""Apply retention rules to a run that is not live. No torch."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from trainhooks import storage
from trainhooks.errors import DamageError, UsageError
from trainhooks.folder import commit, rollback
from trainhooks.folder.catalogue import Record
from trainhooks.folder.outputs import outputs_in
from trainhooks.folder.ownership import latest_rules
from trainhooks.folder.retention import Policy, reasons_to_keep
from trainhooks.folder.verify import verify
from trainhooks.formats.manifest import Retention
from trainhooks.hooks.arguments import flag, optional_function, whole
from trainhooks.storage.lock import FolderInUseError, refuse_if_locked
from trainhooks.tools.reporting import OnProgress, counter
from trainhooks.tools.run_folder import check_choice, choose_ranking, read_run
from trainhooks.wording import argument

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decision:
    """What `prune` decided about one checkpoint.

    Attributes:
        name: Such as `"epoch_3"`.
        action: `"keep"`, `"remove"`, or `"damaged"` for one that is left alone.
        size: Its bytes, or None if its manifest is damaged.
        kept_for: Why it stays, such as `("newest", "last 2")`.
        problem: The damage, or None.
    """

    name: str
    action: Literal["keep", "remove", "damaged"]
    size: int | None = None
    kept_for: tuple[str, ...] = ()
    problem: str | None = None


@dataclass(frozen=True)
class Pruning:
    """What `prune` did, or would do.

    Attributes:
        dry_run: True if nothing was touched, because `yes` was not given.
        checkpoints: A decision for each, oldest first. Those whose manifest is damaged come before the others.
    """

    dry_run: bool
    checkpoints: tuple[Decision, ...]


def prune(
    directory: str | os.PathLike[str],
    *,
    keep_last: int | None = None,
    keep_every_epochs: int | None = None,
    keep_best: int | None = None,
    metric: str | None = None,
    rule: Literal["min", "max"] | None = None,
    retention: Policy | None = None,
    processor: Any = None,
    yes: bool = False,
    progress: OnProgress = None,
) -> Pruning:
    """Remove the checkpoints that the retention rules do not keep. Without `yes=True`, only say which they are.

    The rules are those that the run stored with its newest checkpoint, changed by the arguments given. What stays is
    verified before anything is removed, and a damaged checkpoint is left alone and fills no place.

    Args:
        directory: A run folder that no job is using.
        keep_last: Keep this many of the newest.
        keep_every_epochs: Keep the end of every Nth epoch. 0 turns the run's rule off.
        keep_best: Keep this many of the best by each of the run's metrics, or by `metric`.
        metric: The metric that says which are best. The run's own metrics go on keeping theirs.
        rule: Whether less or more of that metric is better. The default is the run's own rule.
        retention: A policy, as for `CheckpointHook`. A run stores only the name of its own, so all its checkpoints stay
            unless this or `keep_last` takes that policy's place.
        processor: Your own processor, if its `remove_checkpoints` should do the removing.
        yes: Really remove them.
        progress: Called as `progress(label, done, total)` while the work goes on.

    Raises:
        TrainhooksError: A live job holds the folder. The error's `owner` says which.
        UsageError: An argument is wrong, or the folder holds no checkpoints.
    """
    keep_last, keep_best = _count(keep_last, "keep_last"), _count(keep_best, "keep_best")
    keep_every_epochs = _count(keep_every_epochs, "keep_every_epochs", least=0)
    optional_function(retention, "retention")
    if processor is not None and (isinstance(processor, type) or not hasattr(processor, "remove_checkpoints")):
        raise UsageError(f"{argument('processor')} must be an instance of CheckpointProcessor, not {processor!r}.")
    check_choice(rule, "rule", ("min", "max"))
    yes, folder = flag(yes, argument("yes")), storage.resolve(directory)
    found = read_run(folder)
    if not found.records and not found.damaged:
        raise UsageError(f"{folder} holds no checkpoints with a manifest, and only those are pruned. Check the path.")
    with contextlib.ExitStack() as stack:
        _lock(folder, stack, writing=yes)
        catalogue = read_run(folder)
        rows = [Decision(storage.basename(item.path), "damaged", problem=item.problem) for item in catalogue.damaged]
        if catalogue.records:
            rules = _rules(catalogue.records, keep_last, keep_every_epochs, keep_best, metric, rule)
            needed = {f"source of {name}": source for name, source in outputs_in(folder).items()}
            if (decision := rollback.pending(folder)) and decision.to:
                needed["to be rolled back to"] = decision.to
            rows += _plan(catalogue.records, rules, retention, needed, progress)
        if yes:
            surplus = {row.name for row in rows if row.action == "remove"}
            advance = counter(progress, "Removing", len(surplus))
            for record in [item for item in catalogue.records if item.name in surplus]:
                if processor is None:
                    commit.remove(record)
                else:
                    processor.remove_checkpoints(record.checkpoint)
                advance(1)
    return Pruning(not yes, tuple(rows))


def _count(value: int | None, name: str, least: int = 1) -> int | None:
    return None if value is None else whole(value, argument(name), least=least)


def _lock(folder: str, stack: contextlib.ExitStack, *, writing: bool) -> None:
    try:
        if writing:
            stack.enter_context(storage.locked(folder, take_over=False))
        else:
            # A dry run keeps no job from starting, and works in a folder that cannot be written.
            refuse_if_locked(folder)
    except FolderInUseError as error:
        raise FolderInUseError(
            f"{folder} is in use by a live job: {error.owner}. It prunes for itself: wait until it ends, or stop it.",
            error.owner,
        ) from error


def _rules(
    records: Sequence[Record],
    keep_last: int | None,
    keep_every_epochs: int | None,
    keep_best: int | None,
    metric: str | None,
    rule: str | None,
) -> Retention:
    rules = latest_rules(records)
    if keep_last is not None:
        if rules.policy is not None:
            log.warning("%s takes the place of the run's retention policy, %s.", argument("keep_last"), rules.policy)
        rules = replace(rules, keep_last=keep_last, policy=None)
    if keep_every_epochs is not None:
        rules = replace(rules, keep_every_epochs=keep_every_epochs or None)
    if metric or rule or (keep_best and not rules.best):
        chosen = choose_ranking(records, metric, rule, keep_best or 1)
        # The run's other rankings stay in force beside the one that was asked for.
        others = [
            ranking
            for ranking in rules.best
            if not keep_best or (ranking.metric_key, ranking.rule) != (chosen.metric_key, chosen.rule)
        ]
        return replace(rules, best=(*others, chosen))
    return replace(rules, best=tuple(replace(item, keep=keep_best or item.keep) for item in rules.best))


def _plan(
    records: Sequence[Record], rules: Retention, policy: Policy | None, needed: Mapping[str, str], progress: OnProgress
) -> list[Decision]:
    """A checkpoint gives way only to ones that are whole: a damaged one is left alone, and fills no place."""
    problems: dict[str, str | None] = {}
    while True:
        counted = [item for item in records if not problems.get(item.path)]
        reasons = reasons_to_keep(counted, rules, policy)
        for item in counted:
            reasons[item.path] += [reason for reason, name in needed.items() if name == item.name]
        unchecked = [item for item in counted if reasons[item.path] and item.path not in problems]
        if not unchecked or all(reasons.values()):
            break
        advance = counter(progress, "Verifying what stays", sum(item.checkpoint.size for item in unchecked))
        for item in unchecked:
            problems[item.path] = _damage(item)
            advance(item.checkpoint.size)
    return [
        Decision(
            item.name,
            "keep" if reasons[item.path] else "remove",
            item.checkpoint.size,
            tuple(dict.fromkeys(reasons[item.path])),
        )
        if item.path in reasons
        else Decision(item.name, "damaged", item.checkpoint.size, problem=problems[item.path])
        for item in records
    ]


def _damage(record: Record) -> str | None:
    try:
        verify(record)
    except DamageError as error:
        return str(error)
    return None
