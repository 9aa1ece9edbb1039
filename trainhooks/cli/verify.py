"""``trainhooks verify``: check files against whatever checksums they have."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from trainhooks import storage, tools
from trainhooks.cli import console


def main(argv: Sequence[str]) -> int:
    parser = console.Parser(
        "verify",
        "Check a run folder, a checkpoint or an output against our checksums, or another tool's files against theirs.",
        "trainhooks verify runs/demo\ntrainhooks verify runs/demo/epoch_3 downloads/model.pth --json",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a run folder, a checkpoint, a file or a model folder")
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    options = parser.parse_args(argv)
    with console.progress() as progress:
        found = tools.verify(*options.paths, progress=progress)
    for _, paths in itertools.groupby(found.without_manifest, storage.parent):
        names = ", ".join(map(storage.basename, paths))
        console.note(f"Not checked, since they have no manifest: {names}. Name one to check its CRCs.")
    rows, counts = found.checks, Counter(check.status for check in found.checks)
    if options.json:
        console.print_json([asdict(row) for row in rows])
    else:
        console.table(
            ["name", "status", "detail"],
            [[row.path if len(options.paths) > 1 else row.name, row.status, row.detail] for row in rows],
            styles=[{"ok": "", "unchecked": "yellow"}.get(row.status, "red") for row in rows],
        )
        console.say(", ".join(f"{count} {status}" for status, count in counts.items()) + ".")
    return 0 if found.ok else 1 if counts["damaged"] else 2
