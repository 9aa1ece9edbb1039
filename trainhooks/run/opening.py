"""Open a run's folder and its mirror, and find out before any training whether they will serve."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import replace

from trainhooks import storage
from trainhooks.errors import UsageError
from trainhooks.folder.ownership import latest_rules
from trainhooks.formats.manifest import Retention
from trainhooks.hooks.context import HookContext
from trainhooks.hooks.requests import Wishes, is_abort
from trainhooks.layouts.access import SharedFolders
from trainhooks.processors.processor import CheckpointProcessor, layout_of
from trainhooks.ranks import Ranks
from trainhooks.saving.mirror import Mirror
from trainhooks.saving.publish import Publisher
from trainhooks.saving.run_folder import RunFolder
from trainhooks.saving.store import Store

log = logging.getLogger(__name__)

# A preemption and the run's end have waited for the mirror already. This is for the journal's last line, or a crash.
_LAST_WORDS_SECONDS = 20.0


def mirror_of(directory: str, mirror: str | os.PathLike[str] | None) -> str | None:
    if mirror is None:
        return None
    if not isinstance(mirror, (str, os.PathLike)) or not os.fspath(mirror):
        raise UsageError(f"mirror must be the path or the URL of a folder, or None, and not {mirror!r}.")
    if not storage.is_local(directory):
        raise UsageError(f"A mirror stands behind a local run folder, and {directory} is none. Swap the two.")
    if storage.is_local(resolved := storage.resolve(mirror)):
        paths = [os.path.realpath(path) for path in (directory, resolved)]
        if os.path.commonpath(paths) in paths:
            raise UsageError(f"The mirror {resolved} and the run folder {directory} must lie outside each other.")
    return resolved


def open_folder(
    context: HookContext, processor: CheckpointProcessor, wishes: Wishes, ranks: Ranks, stack: contextlib.ExitStack
) -> RunFolder:
    directory, folders = context.directory, SharedFolders(may_relay=context.mirror is not None)
    store, mirror = Store(directory, ranks, stack), None
    if context.mirror is not None:
        mirror = _open_mirror(Mirror(context.mirror, store, wishes.policy), wishes.rules, ranks, stack)
        store.look_again()
    layout_of(processor).senders(directory, folders, ranks)
    if folders.cut_off(directory, ranks) and not store.is_used:
        store.check_other_disks()
    rules = _with_earlier_rankings(wishes.rules, store, speaks=ranks.is_leader)
    publisher = ranks.together(lambda: Publisher(directory, processor, context.state, rules))
    ranks.on_leader(lambda: publisher.prepare(store.records))
    return RunFolder(processor, store, publisher, folders, rules, wishes.policy, mirror)


def _open_mirror(mirror: Mirror, rules: Retention, ranks: Ranks, stack: contextlib.ExitStack) -> Mirror:
    stack.push(lambda kind, error, trace: mirror.close(last_words=0 if is_abort(error) else _LAST_WORDS_SECONDS))
    ranks.on_leader(lambda: mirror.fetch(rules))
    return mirror


def _with_earlier_rankings(rules: Retention, store: Store, *, speaks: bool) -> Retention:
    """One launch without a ``BestCheckpointHook`` must not cost the run its best checkpoints."""
    now = {ranking.metric_key: ranking for ranking in rules.best}
    for ranking in latest_rules(store.records).best:
        if now.setdefault(ranking.metric_key, ranking).rule != ranking.rule and speaks:
            log.warning(
                "%s was ranked by %s until now, and its former best may be pruned.", ranking.metric_key, ranking.rule
            )
    return replace(rules, best=tuple(now.values()))
