"""``report``: what happened to some runs, as one page. No torch."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from trainhooks import storage
from trainhooks.errors import UsageError
from trainhooks.journal import history, launches
from trainhooks.tools import run_status
from trainhooks.tools.html_report.story import Found, stories_of
from trainhooks.tools.reporting import OnProgress, counter
from trainhooks.tools.run_folder import read_run_and_journal
from trainhooks.wording import argument


@dataclass(frozen=True)
class Report:
    """What `report` wrote.

    Attributes:
        path: The page.
        runs: The folders of the runs that it shows.
        size: Its size in bytes.
    """

    path: str
    runs: tuple[str, ...]
    size: int


def report(
    directory: str | os.PathLike[str],
    *more: str | os.PathLike[str],
    output: str | os.PathLike[str] = "report.html",
    progress: OnProgress = None,
) -> Report:
    """Write one page, which opens offline, with the runs' curves, launches, time, checkpoints and config changes.

    Args:
        directory: A run folder, or a folder of runs such as a sweep.
        more: Others, to show beside it.
        output: The file to write or replace. Its name ends with `.html`.

    Raises:
        UsageError: A folder holds no run, or the `report` extra is not installed.
    """
    if missing := [name for name in ("plotly", "jinja2") if find_spec(name) is None]:
        raise UsageError(
            f"A report needs {' and '.join(missing)}, from the report extra. "
            "Run `pip install '.[report]'` in a clone of trainhooks."
        )
    from trainhooks.tools.html_report.page import page_of

    path = storage.resolve(output)
    # The ending also keeps a slip of the hand from replacing a checkpoint.
    if not path.lower().endswith((".html", ".htm")) or storage.kind(path) == "folder":
        raise UsageError(f"{argument('output')} takes a file whose name ends with .html, not {path}.")
    with _noting_warnings() as warnings:
        found = _runs_in([storage.resolve(folder) for folder in (directory, *more)])
        stories = stories_of(found, counter(progress, "Reading runs", len(found)))
    content = page_of(stories, list(dict.fromkeys(warnings))).encode()
    storage.make_folder(storage.parent(path))
    storage.write_bytes(path, content)
    return Report(path, tuple(run.folder for run in found), len(content))


def _runs_in(folders: Sequence[str]) -> list[Found]:
    found: dict[str, Found] = {}
    for folder in folders:
        own = Found(folder, *read_run_and_journal(folder))
        runs = [own] if own.records or own.launches else [Found(*run) for run in run_status.runs_in(folder)]
        if not runs:
            raise UsageError(f"There is no run in {folder}, or below it. Check the path.")
        found |= {run.folder: run for run in runs}
    return list(found.values())


@contextlib.contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """Whoever is sent the page must learn of a gap or a damaged run too. A filter leaves the logging as it is."""
    warnings: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        warnings.append(record.getMessage())
        return True

    with contextlib.ExitStack() as stack:
        for logger in (history.log, launches.log, run_status.log):
            logger.addFilter(note)
            stack.callback(logger.removeFilter, note)
        yield warnings
