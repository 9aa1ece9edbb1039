import math
import random
from collections import Counter

import pytest

from trainhooks.folder import retention, roster
from trainhooks.folder.catalogue import Record, age_order
from trainhooks.formats.manifest import Manifest, Origin, Progress, Ranking, Retention


@pytest.mark.parametrize("ranking", [Ranking("score", "min", 1), Ranking("score", "max", 3)])
def test_what_a_roster_remembers_is_what_a_fresh_look_finds(ranking):
    dice, rules = random.Random(0), Retention(keep_last=6, best=(ranking,))
    records, expected = [], {}
    for number in range(600):
        # Mostly a later step. Now and then the same step again, an earlier one, or a name that is taken.
        step, name = number // 2 - dice.choice([0] * 9 + [5]), f"iter_{number - dice.choice([0] * 9 + [3])}"
        metrics = dice.choice([{}, {"score": math.nan}, *[{"score": float(dice.randrange(9))}] * 6])
        origin = Origin(run="a", name=dice.choice([name] * 19 + ["copied"]))
        manifest = Manifest(
            progress=Progress(0, step, 0), created_ns=number, metrics=metrics, reasons=("x",), origin=origin
        )
        expected[f"/{name}"] = Record(f"/{name}", manifest)
        records = roster.with_added(records, expected[f"/{name}"])
        assert retention.best_records(records, ranking) == retention.best_records(list(records), ranking)
        gone = [record.path for record in retention.surplus(records, rules, None)]
        assert gone == [path for path, why in retention.reasons_to_keep(list(records), rules).items() if not why]
        gone += [record.path for record in records if dice.random() < 0.05]
        records, expected = roster.without(records, gone), {path: expected[path] for path in expected.keys() - gone}
        assert records == sorted(expected.values(), key=age_order)
        assert roster.column(records, "checkpoint.created") == [record.checkpoint.created for record in records]
        for name in ("maker", "stem", "step_key"):
            assert roster.tally(records, name) == Counter(getattr(record, name) for record in records)
        assert roster.checkpoints_of(records) == tuple(record.checkpoint for record in records)
        assert retention.ranked(records.checkpoints, ranking) == retention.ranked(list(records.checkpoints), ranking)
