"""All that the commands print. Text is shown as it is: a name from a file is never markup or an escape code."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import logging
import math
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from trainhooks.wording import printable

if TYPE_CHECKING:
    from rich.console import Console

_GAP = "  "


class PrintableParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


class Parser(PrintableParser):
    """A subcommand's parser, whose help ends with ``examples``."""

    def __init__(self, command: str, description: str, examples: str, usage: str | None = None) -> None:
        super().__init__(
            prog=f"trainhooks {command}".strip(),
            usage=usage,
            description=description,
            epilog=f"examples:\n{textwrap.indent(examples, '  ')}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )


def say(line: object = "", style: str = "") -> None:
    """One line on standard output, in a rich ``style``."""
    _write(sys.stdout, [(printable(line), style)])


def note(message: str, style: str = "") -> None:
    """A message on standard error. Its further lines are indented, so that none passes for a message of its own."""
    first, *rest = (printable(line) for line in message.split("\n"))
    _write(sys.stderr, [(first, style), *((f"  {line.lstrip()}", style) for line in rest)])


def error(message: str) -> None:
    note(f"error: {message}", "red")


def table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[str] = (), styles: Sequence[str] = ()
) -> None:
    """Columns named in ``right`` are aligned there. ``styles`` has one for each row, if any."""
    cells = [[printable(cell) for cell in row] for row in (columns, *rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    terminal = _terminal(sys.stdout)
    if terminal is not None and sum(widths) + len(_GAP) * (len(widths) - 1) > terminal.width:
        from rich.table import Table
        from rich.text import Text

        grid = Table(box=None, pad_edge=False, header_style="bold", row_styles=styles)
        for column in columns:
            grid.add_column(Text(printable(column)), justify="right" if column in right else "left", overflow="fold")
        for row in cells[1:]:
            grid.add_row(*map(Text, row))
        terminal.print(grid)
        return

    def padded(column: str, width: int, cell: str) -> str:
        space = " " * (width - _width(cell))
        return space + cell if column in right else cell + space

    # rich takes a millisecond to lay out a row, which is worth it only where rows must be wrapped.
    lines = [_GAP.join(map(padded, columns, widths, row)).rstrip() for row in cells]
    _write(sys.stdout, itertools.zip_longest(lines, ["bold", *styles], fillvalue=""))


def _width(cell: str) -> int:
    if cell.isascii():
        return len(cell)
    from rich.cells import cell_len

    return cell_len(cell)


def print_json(value: object) -> None:
    """Strict ASCII JSON on standard output. NaN and infinity are written as text, as in a manifest."""
    sys.stdout.write(json.dumps(_jsonable(value), indent=2, allow_nan=False) + "\n")


def print_json_rows(rows: Sequence[Mapping[str, float]]) -> None:
    """As ``print_json``, with a line for each row, and quick enough for millions."""
    encode = json.JSONEncoder(allow_nan=False).encode
    lines = (encode(row if all(map(math.isfinite, row.values())) else _jsonable(row)) for row in rows)
    sys.stdout.write("[\n" + ",\n".join(lines) + "\n]\n")


def _jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, str | int) else str(value)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str, float, float | None], None] | None]:
    """A progress callback that draws a bar on standard error, or None if that is no terminal."""
    if (output := _terminal(sys.stderr)) is None:
        yield None
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=output, transient=True, redirect_stdout=False) as bar:

        def show(label: str, done: float, total: float | None) -> None:
            if not bar.tasks or (bar.tasks[0].description, bar.tasks[0].total) != (printable(label), total):
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(printable(label), total=total)
            bar.update(bar.task_ids[0], completed=done)

        yield show


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: {record.getMessage()}", "yellow")


@contextlib.contextmanager
def showing_warnings() -> Iterator[None]:
    """Print the library's warnings as safely as everything else."""
    logger, handler = logging.getLogger("trainhooks"), _Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _write(stream: TextIO, lines: Iterable[tuple[str, str]]) -> None:
    """Printable lines, each with its style."""
    if (terminal := _terminal(stream)) is None:
        stream.writelines(f"{line}\n" for line, _ in lines)
        stream.flush()
        return
    from rich.text import Text

    for line, style in lines:
        terminal.print(Text(line, style), soft_wrap=True)


def _terminal(stream: TextIO) -> Console | None:
    """None for a file or a pipe, which get plain lines and do not wait for rich to be imported."""
    if not stream.isatty():
        return None
    from rich.console import Console

    return Console(file=stream, markup=False, emoji=False, highlight=False)
