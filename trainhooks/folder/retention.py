"""Which checkpoints to keep. A checkpoint stays if any rule keeps it. All lists of them have the oldest first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter

from trainhooks.errors import UsageError
from trainhooks.folder.catalogue import Checkpoint, Record, step_key
from trainhooks.folder.ownership import made_by_the_run
from trainhooks.folder.roster import Standings, checkpoints_of, column
from trainhooks.formats.manifest import Ranking, Retention

Policy = Callable[[Sequence[Checkpoint]], Iterable[Checkpoint]]

# Saves made only for these reasons have served their purpose once something supersedes them.
BEST = "best"
PREEMPTION = "preemption"
UNKNOWN_POLICY = "left to the policy"

_SUPERSEDED = frozenset({BEST, PREEMPTION})


def last(checkpoints: Sequence[Checkpoint], count: int) -> list[Checkpoint]:
    """The newest ``count``. A step that was saved twice counts once, by its later checkpoint."""
    newest = list(checkpoints[max(len(checkpoints) - count, 0) :])
    if len(set(map(step_key, newest))) == len(newest):
        return newest
    return [checkpoints[at] for at in reversed(_distinct(checkpoints, reversed(range(len(checkpoints))), count))]


def ranked(checkpoints: Sequence[Checkpoint], ranking: Ranking) -> list[Checkpoint]:
    """The best first. NaN never ranks, the earlier wins a tie, and a step that was saved twice counts once."""
    return [checkpoints[at] for at in _ranked_places(checkpoints, ranking)]


def best_records(records: Sequence[Record], ranking: Ranking) -> list[Record]:
    return [records[at] for at in _ranked_places(checkpoints_of(records), ranking)]


def best_scores(records: Sequence[Record], rules: Retention) -> dict[str, float]:
    """The best value of each ranked metric that has one."""
    winners = {ranking.metric_key: best_records(records, ranking) for ranking in rules.best}
    return {key: found[0].manifest.metrics[key] for key, found in winners.items() if found}


def reasons_to_keep(records: Sequence[Record], rules: Retention, policy: Policy | None = None) -> dict[str, list[str]]:
    """For the path of each checkpoint, oldest first, why it stays. No reason means that it goes."""
    made = made_by_the_run(records)
    reasons = {record.path: ["not made by the run"] for record in records}
    reasons.update((item.path, []) for item in made)
    for reason, kept in _rules(made, rules, policy):
        for item in kept:
            reasons[item.path].append(reason)
    return reasons


def surplus(records: Sequence[Record], rules: Retention, policy: Policy | None) -> list[Record]:
    """Those for which ``reasons_to_keep`` has none."""
    if rules.periodic and rules.keep_last is None and policy is None and not any(column(records, "is_inherited")):
        return []
    made = made_by_the_run(records)
    kept = set(map(attrgetter("path"), chain.from_iterable(kept for _, kept in _rules(made, rules, policy))))
    return [made[at] for at, path in enumerate(column(made, "path")) if path not in kept]


def _rules(
    made: Sequence[Record], rules: Retention, policy: Policy | None
) -> Iterator[tuple[str, Iterable[Checkpoint]]]:
    """Each rule's name, and what it keeps."""
    everything = checkpoints_of(made)
    # What a fork has inherited stays only for its score.
    is_fork = any(column(made, "is_inherited"))
    own = checkpoints_of([item for item in made if not item.is_inherited]) if is_fork else everything
    yield "newest", own[-1:]
    if own and not own[-1].is_finite:
        yield "newest finite", [item for item in own if item.is_finite][-1:]
    for ranking in rules.best:
        for place, item in enumerate(ranked(everything, ranking), 1):
            yield f"{BEST} {ranking.metric_key}{f' #{place}' if ranking.keep > 1 else ''}", [item]
    yield "kept for good", filter(attrgetter("is_pinned"), own)
    if every := rules.keep_every_epochs:
        yield f"every {every} epochs", [item for item in own if item.is_epoch_end and not item.progress.epoch % every]
    if (count := rules.keep_last) is not None:
        # While the run is within its limit, even the earlier save of a step stays.
        yield f"last {count}", own if len(own) <= count else last(own, count)
    if policy is not None:
        yield "the retention policy", _checked(policy, own) if own else ()
    elif rules.policy is not None:
        # The manifest has only the function's name, so nothing here can tell what it would let go.
        yield f"{UNKNOWN_POLICY} {rules.policy}", own
    elif count is None:
        yield "no limit", own if rules.periodic else [item for item in own if not _SUPERSEDED.issuperset(item.reasons)]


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


def _ranked_places(checkpoints: Sequence[Checkpoint], ranking: Ranking) -> list[int]:
    known = checkpoints.contenders if isinstance(checkpoints, Standings) else {}
    key, among = ranking.metric_key, known.get(ranking, range(len(checkpoints)))
    scored = [at for at in among if not math.isnan(checkpoints[at].metrics.get(key, math.nan))]
    scored.sort(key=lambda at: checkpoints[at].metrics[key], reverse=ranking.rule == "max")
    places = _distinct(checkpoints, iter(scored), ranking.keep)
    known[ranking] = sorted(places)
    return places


def _distinct(checkpoints: Sequence[Checkpoint], places: Iterator[int], count: int) -> list[int]:
    found: dict[str, int] = {}
    while len(found) < count and (at := next(places, None)) is not None:
        found.setdefault(step_key(checkpoints[at]), at)
    return list(found.values())
