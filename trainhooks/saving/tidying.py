"""Tidying after a save. Its failures cost no checkpoint, so they only warn, and the next save tries again."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence

from trainhooks import storage
from trainhooks.errors import TrainhooksError, UsageError
from trainhooks.folder import commit
from trainhooks.folder.catalogue import SPARE_SUFFIX, Checkpoint, Record, age_order
from trainhooks.storage.lock import FolderInUseError

log = logging.getLogger(__name__)


class LinkDamageError(UsageError):
    """This one does end the run: older checkpoints were about to be pruned in favour of a damaged one."""


def settled(records: Sequence[Record], prefix: str) -> list[Record] | None:
    """The records once a failed save at ``prefix`` is cleared away, or None if that fails too."""
    with tried_again_later(f"Could not clear up after {storage.basename(prefix)}"):
        found = commit.settle(prefix)
        others = [item for item in records if item.path not in (prefix, prefix + SPARE_SUFFIX)]
        return sorted([*others, found], key=age_order) if found else others
    return None


def prune(surplus: Sequence[Record], remove: Callable[[Checkpoint], None]) -> set[str]:
    """Return the paths of those that were removed."""
    removed = set()
    for record in surplus:
        with tried_again_later(f"Could not remove {record.name}"):
            remove(record.checkpoint)
            removed.add(record.path)
    return removed


@contextlib.contextmanager
def tried_again_later(what: str) -> Iterator[None]:
    try:
        yield
    except (LinkDamageError, FolderInUseError):
        raise
    except (TrainhooksError, OSError) as error:
        log.warning("%s, and will try again after the next save. %s", what, error)
