"""Which checkpoints to keep. A checkpoint stays if any rule keeps it. All lists of them have the oldest first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress

from trainhooks.errors import UsageError
from trainhooks.folder.catalogue import Checkpoint, Record, step_key
from trainhooks.folder.ownership import made_by_the_run
from trainhooks.folder.roster import Standings, checkpoints_of, column, tally
from trainhooks.formats.manifest import Ranking, Retention

Policy = Callable[[Sequence[Checkpoint]], Iterable[Checkpoint]]

# Saves made only for these reasons have served their purpose once something supersedes them.
BEST = "best"
PREEMPTION = "preemption"
UNKNOWN_POLICY = "left to the policy"

_SUPERSEDED = frozenset({BEST, PREEMPTION})


def last(checkpoints: Sequence[Checkpoint], count: int) -> list[Checkpoint]:
    """The newest ``count``. A step that was saved twice counts once, by its later checkpoint."""
    return [checkpoints[at] for at in _last_places(checkpoints, range(len(checkpoints)), count)]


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
    for reason, places in _rules(made, rules, policy):
        for at in places:
            reasons[made[at].path].append(reason)
    return reasons


def surplus(records: Sequence[Record], rules: Retention, policy: Policy | None) -> list[Record]:
    """Those for which ``reasons_to_keep`` has none."""
    made = made_by_the_run(records)
    going = set(range(len(made))).difference(*(places for _, places in _rules(made, rules, policy)))
    return [made[at] for at in sorted(going)]


def _rules(made: Sequence[Record], rules: Retention, policy: Policy | None) -> Iterator[tuple[str, Iterable[int]]]:
    """Each rule's name, and the places of what it keeps: a range of places costs less than thousands of records."""
    everything, inherited = checkpoints_of(made), column(made, "is_inherited")

    def having(attribute: str) -> list[int]:
        return [at for at in compress(range(len(made)), column(made, attribute)) if not inherited[at]]

    # What a fork has inherited stays only for its score.
    own = [at for at, is_so in enumerate(inherited) if not is_so] if any(inherited) else range(len(made))
    yield "newest", own[-1:]
    if own and not everything[own[-1]].is_finite:
        yield "newest finite", having("checkpoint.is_finite")[-1:]
    for ranking in rules.best:
        for place, at in enumerate(_ranked_places(everything, ranking), 1):
            yield f"{BEST} {ranking.metric_key}{f' #{place}' if ranking.keep > 1 else ''}", [at]
    yield "kept for good", having("checkpoint.is_pinned")
    if every := rules.keep_every_epochs:
        epochs = column(made, "checkpoint.progress.epoch")
        yield f"every {every} epochs", [at for at in having("checkpoint.is_epoch_end") if not epochs[at] % every]
    if (limit := rules.keep_last) is not None:
        # They are simply the newest if no step was saved twice. While the run is within its limit, both saves stay.
        are_newest = len(own) <= limit or len(tally(made, "step_key")) == len(made)
        yield f"last {limit}", own[max(len(own) - limit, 0) :] if are_newest else _last_places(everything, own, limit)
    if policy is not None:
        place_of = {everything[at].path: at for at in own}
        kept = _checked(policy, [everything[at] for at in own]) if own else ()
        yield "the retention policy", [place_of[item.path] for item in kept]
    elif rules.policy is not None:
        # The manifest has only the function's name, so nothing here can tell what it would let go.
        yield f"{UNKNOWN_POLICY} {rules.policy}", own
    elif limit is None:
        yield "no limit", own if rules.periodic else [at for at in own if set(everything[at].reasons) - _SUPERSEDED]


def _last_places(checkpoints: Sequence[Checkpoint], among: Sequence[int], limit: int) -> list[int]:
    return _distinct(checkpoints, reversed(among), limit)[::-1]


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
