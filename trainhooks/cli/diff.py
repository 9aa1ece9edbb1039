"""``trainhooks diff``: which weights differ between two checkpoints, and by how much."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from trainhooks import tools
from trainhooks.cli import console
from trainhooks.cli.options import add_reading_options, call
from trainhooks.wording import plural

_SHOWN = 40


def main(argv: Sequence[str]) -> int:
    options = _parser().parse_args(argv)
    found = call(tools.diff, options)
    if options.json:
        console.print_json(asdict(found))
    else:
        console.say(f"A: {found.a}")
        console.say(f"B: {found.b}")
        exact = options.atol is None and options.rtol is None
        _show(found.differences, found.same, exact=exact, limit=None if options.all else _SHOWN)
    return 0 if found.identical else 1


def _parser() -> argparse.ArgumentParser:
    parser = console.Parser(
        "diff",
        "Compare the weights of two checkpoints in any formats: bit for bit, unless a tolerance is given.",
        "trainhooks diff runs/demo/epoch_2 runs/demo/epoch_3\ntrainhooks diff runs/demo half.safetensors --rtol 0.01",
    )
    parser.add_argument("a", metavar="A", help="ours or another tool's; a run means its newest")
    parser.add_argument("b", metavar="B")
    add_reading_options(parser)
    for side in "ab":
        parser.add_argument(f"--key-{side}", action="append", metavar="KEY", help=f"as --key, for {side.upper()} alone")
    parser.add_argument("--atol", type=float, help="accept |B - A| <= atol + rtol * |A|, and other dtypes")
    parser.add_argument("--rtol", type=float)
    parser.add_argument("--all", action="store_true", help=f"list more than {_SHOWN} differences")
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _show(differences: Sequence[tools.Difference], same: int, *, exact: bool, limit: int | None) -> None:
    if not differences:
        console.say(f"The same{', bit for bit' if exact else ' within the tolerance'}: {plural(same, 'tensor')}.")
        return
    numbers = ["changed", "max abs", "relative"]
    console.table(
        ["name", "difference", "A", "B", *numbers],
        [
            [
                item.name,
                item.kind,
                item.a or "",
                item.b or "",
                "" if item.changed is None else f"{item.changed:,} of {item.values:,}",
                *("" if value is None else f"{value:.3g}" for value in (item.max_abs, item.relative)),
            ]
            for item in differences[:limit]
        ],
        right=numbers,
    )
    kinds = ", ".join(f"{kind}: {count}" for kind, count in Counter(item.kind for item in differences).items())
    more = " --all lists every one." if limit and len(differences) > limit else ""
    console.say(f"{len(differences)} different ({kinds}), {same} the same.{more}")
