"""Which checkpoints to keep. Each rule is a function from a run's checkpoints, oldest first, to those that stay."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial

from trainhooks.errors import UsageError
from trainhooks.folder.catalogue import Checkpoint, Record
from trainhooks.folder.ownership import made_by_the_run
from trainhooks.formats.manifest import Ranking, Retention

Policy = Callable[[Sequence[Checkpoint]], Iterable[Checkpoint]]

# Saves made only for these reasons have served their purpose once something supersedes them.
BEST = "best"
PREEMPTION = "preemption"
UNKNOWN_POLICY = "left to the policy"


def last(checkpoints: Sequence[Checkpoint], count: int) -> list[Checkpoint]:
    """The newest ``count``. A step that was saved twice counts once, by its later checkpoint."""
    return _distinct(reversed(checkpoints), count)[::-1]


def ranked(checkpoints: Sequence[Checkpoint], ranking: Ranking) -> list[Checkpoint]:
    """The best first. NaN never ranks, the earlier wins a tie, and a step that was saved twice counts once."""
    key = ranking.metric_key
    scored = [item for item in checkpoints if not math.isnan(item.metrics.get(key, math.nan))]
    return _distinct(sorted(scored, key=lambda item: item.metrics[key], reverse=ranking.rule == "max"), ranking.keep)


def best_records(records: Sequence[Record], ranking: Ranking) -> list[Record]:
    by_path = {record.path: record for record in records}
    return [by_path[item.path] for item in ranked([record.checkpoint for record in records], ranking)]


def best_scores(records: Sequence[Record], rules: Retention) -> dict[str, float]:
    """The best value of each ranked metric that has one."""
    winners = {ranking.metric_key: best_records(records, ranking) for ranking in rules.best}
    return {key: found[0].manifest.metrics[key] for key, found in winners.items() if found}


def reasons_to_keep(records: Sequence[Record], rules: Retention, policy: Policy | None = None) -> dict[str, list[str]]:
    """For the path of each checkpoint, oldest first, why it stays. No reason means that it goes."""
    made = made_by_the_run(records)
    own = tuple(record.checkpoint for record in made if not record.is_inherited)
    reasons = {record.path: ["not made by the run"] for record in records}
    reasons.update((item.path, []) for item in made)
    for reason, rule in _rules(rules, policy):
        # What a fork has inherited stays only for its score.
        among = tuple(record.checkpoint for record in made) if reason.startswith(BEST) else own
        for item in rule(among) if among else ():
            reasons[item.path].append(reason)
    return reasons


def surplus(records: Sequence[Record], rules: Retention, policy: Policy | None) -> list[Record]:
    if rules.periodic and rules.keep_last is None and policy is None and not any(item.is_inherited for item in records):
        return []
    reasons = reasons_to_keep(records, rules, policy)
    return [record for record in records if not reasons[record.path]]


def _rules(rules: Retention, policy: Policy | None) -> Iterator[tuple[str, Policy]]:
    yield "newest", partial(last, count=1)
    yield "newest finite", _newest_finite
    for ranking in rules.best:
        for place in range(ranking.keep):
            number = f" #{place + 1}" if ranking.keep > 1 else ""
            yield f"{BEST} {ranking.metric_key}{number}", partial(_at_place, ranking=ranking, place=place)
    yield "kept for good", partial(filter, lambda item: item.is_pinned)
    if every := rules.keep_every_epochs:
        yield (
            f"every {every} epochs",
            partial(filter, lambda item: item.is_epoch_end and not item.progress.epoch % every),
        )
    if rules.keep_last is not None:
        yield f"last {rules.keep_last}", partial(_last_or_all, count=rules.keep_last)
    if policy is not None:
        yield "the retention policy", partial(_checked, policy)
    elif rules.policy is not None:
        # The manifest has only the function's name, so nothing here can tell what it would let go.
        yield f"{UNKNOWN_POLICY} {rules.policy}", list
    elif rules.keep_last is None:
        yield "no limit", partial(filter, lambda item: rules.periodic or set(item.reasons) - {BEST, PREEMPTION})


def _last_or_all(checkpoints: Sequence[Checkpoint], count: int) -> Sequence[Checkpoint]:
    """While the run is within its limit, even the earlier save of a step stays."""
    return checkpoints if len(checkpoints) <= count else last(checkpoints, count)


def _newest_finite(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    return [] if checkpoints[-1].is_finite else [item for item in checkpoints if item.is_finite][-1:]


def _at_place(checkpoints: Sequence[Checkpoint], ranking: Ranking, place: int) -> list[Checkpoint]:
    return ranked(checkpoints, ranking)[place : place + 1]


def _checked(policy: Policy, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """A policy that returns the wrong thing must not be taken for one that keeps nothing."""
    result = policy(list(checkpoints))
    paths = {item.path for item in checkpoints}
    if not isinstance(result, Iterable) or isinstance(result, str):
        problem = "one checkpoint that is in no list" if isinstance(result, Checkpoint) else repr(result)
    else:
        kept = list(result)
        if not (wrong := [item for item in kept if not (isinstance(item, Checkpoint) and item.path in paths)]):
            return kept
        problem = f"a list with {wrong[0]!r}"
    raise UsageError(
        f"The retention policy must return a list of the checkpoints that it was given, and returned {problem}. "
        "Nothing was removed."
    )


def _distinct(checkpoints: Iterable[Checkpoint], count: int) -> list[Checkpoint]:
    found: dict[Hashable, Checkpoint] = {}
    for item in checkpoints:
        if len(found) == count:
            break
        # The save at an epoch's last step and the one at that epoch's end get the same key. A save by hand, which
        # has no reasons, may have any counters, so only a copy of it shares its key.
        epoch = item.progress.epoch - 1 if item.is_epoch_end else item.progress.epoch
        found.setdefault((item.progress.step, epoch) if item.reasons else item.created, item)
    return list(found.values())
