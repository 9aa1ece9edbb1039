"""``trainhooks history``: a run's metrics as a table, CSV or JSON."""

from __future__ import annotations

import csv
import re
import sys
from collections.abc import Sequence
from typing import Any

from trainhooks import tools
from trainhooks.cli import console
from trainhooks.wording import printable

# Where a spreadsheet would see a formula begin. In many countries it also starts a cell at each semicolon.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[\s"]*[=+@-])""")


def main(argv: Sequence[str]) -> int:
    parser = console.Parser(
        "history",
        "Print the metrics that a run gave to step_end and epoch_end, as an unbroken run would have given them.",
        "trainhooks history runs/demo\ntrainhooks history runs/demo --csv > metrics.csv",
    )
    parser.add_argument("run", metavar="RUN", help="a run folder")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--csv", action="store_true", help="print CSV, with every digit")
    forms.add_argument("--json", action="store_true", help="print a JSON list, with every digit")
    options = parser.parse_args(argv)
    rows = tools.history(options.run)
    columns = list(dict.fromkeys(["step", "epoch", *(key for row in rows for key in row)]))
    if options.json:
        console.print_json_rows(rows)
    elif options.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(_as_text, columns))
        writer.writerows([row.get(key, "") for key in columns] for row in rows)
    elif rows:
        console.table(columns, ([_brief(row.get(key, "")) for key in columns] for row in rows), right=columns)
    else:
        console.say("The run has given no metrics to step_end or epoch_end.")
    return 0


def _as_text(name: str) -> str:
    return _FORMULA.sub("'", printable(name))


def _brief(value: Any) -> Any:
    return f"{value:.6g}" if isinstance(value, float) else value
