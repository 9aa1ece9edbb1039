"""``trainhooks report``: one page on some runs, which opens offline."""

from __future__ import annotations

from collections.abc import Sequence

from trainhooks import tools
from trainhooks.cli import console
from trainhooks.wording import plural, size_text


def main(argv: Sequence[str]) -> int:
    parser = console.Parser(
        "report",
        "Write one page with the runs' curves, launches, time, checkpoints and config changes. It opens offline.",
        "trainhooks report runs/demo -o report.html\ntrainhooks report runs/baseline sweeps/lr -o compared.html",
    )
    parser.add_argument("directories", nargs="+", metavar="DIR", help="a run folder, or a folder of runs")
    parser.add_argument(
        "-o", "--output", default="report.html", metavar="FILE", help="the page to write (default: %(default)s)"
    )
    options = parser.parse_intermixed_args(argv)
    with console.progress() as progress:
        written = tools.report(*options.directories, output=options.output, progress=progress)
    console.say(f"Wrote {written.path}: {plural(len(written.runs), 'run')}, {size_text(written.size)}.")
    return 0
