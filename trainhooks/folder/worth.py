"""What the loss of a checkpoint would cost, once there is a newer one. It orders the work when time is short."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from trainhooks.folder import retention
from trainhooks.folder.catalogue import Record
from trainhooks.formats.manifest import Retention

# A checkpoint that was saved only for these reasons is there for a resume, and nobody asked for its very step.
_FOR_RESUMING = {"every_steps", "every_minutes", "max_overhead", retention.PREEMPTION}


class Worth(enum.IntEnum):
    NONE = enum.auto()
    # One of the last few, which the next saves push out.
    PASSING = enum.auto()
    # The user keeps it: by a policy, or as an epoch's or a manual save without a limit.
    KEPT = enum.auto()
    # The run's results depend on it, or it is kept for good.
    NEEDED = enum.auto()


def worth_of(records: Sequence[Record], rules: Retention, policy: retention.Policy | None) -> dict[str, Worth]:
    """By path. Being the newest counts for nothing here."""
    reasons = retention.reasons_to_keep(records, rules, policy)
    return {
        item.path: max((_worth(reason, item) for reason in reasons[item.path]), default=Worth.NONE) for item in records
    }


def _worth(reason: str, record: Record) -> Worth:
    if reason in ("newest", "not made by the run"):
        return Worth.NONE
    if reason == "no limit":
        return Worth.NONE if _FOR_RESUMING.issuperset(record.manifest.reasons) else Worth.KEPT
    if reason.startswith("last "):
        return Worth.PASSING
    return Worth.KEPT if "policy" in reason and not reason.startswith(retention.BEST) else Worth.NEEDED
