"""The options that several commands share, and the call that hands parsed options to a tool."""

from __future__ import annotations

import argparse
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import TypeVar

from trainhooks.cli import console

_Result = TypeVar("_Result")
_ABOUT_PRINTING = ("json", "all", "depth")


def call(tool: Callable[..., _Result], options: argparse.Namespace) -> _Result:
    """Run a function of ``trainhooks.tools``, whose arguments are named after the options."""
    arguments = {name: value for name, value in vars(options).items() if name not in _ABOUT_PRINTING}
    with console.progress() as progress:
        return tool(**arguments, progress=progress)


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--include", action="append", metavar="GLOB", help="only the names that match; may be repeated")
    add("--exclude", action="append", metavar="GLOB", help="not the names that match; may be repeated")
    add("--key", action="append", help="the key of the weights in a file with several; repeat to go deeper")
    add("--trusted", action="store_true", help="unpickle a file in full, which runs code that it names")
    add_processor_option(parser)


def add_processor_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--processor", type=_processor, metavar="MODULE.CLASS", help="your own processor, for its files"
    )


def add_ranking_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--metric", metavar="KEY", help="the metric that says which is best (default: the run's own)")
    parser.add_argument("--rule", choices=("min", "max"), help="whether less or more is better (default: the run's)")


def _processor(name: str) -> object:
    """Import a processor class and make one, or import a processor that is made already."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
        return found() if isinstance(found, type) else found
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(
            f"cannot make a processor from {name!r} ({error}). Name a class that needs no arguments, or an instance, "
            "in a module that is installed or in the working folder"
        ) from error


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)
