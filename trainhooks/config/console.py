"""What ``trainhooks train`` prints. Text from a config is shown as it is, and never acts as an escape code."""

import contextlib
import io
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import yaml

from trainhooks.wording import printable_lines


class ConsoleHandler(logging.Handler):
    """Writes to whatever ``sys.stderr`` is at the time: a progress bar replaces it, to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


@contextlib.contextmanager
def printable_messages() -> Iterator[None]:
    """Spell out the control characters in log records and warnings, whichever handlers the config sets up."""
    make_record, format_warning = logging.getLogRecordFactory(), warnings.formatwarning

    def printable_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        # A message that does not fit its arguments is left for the handler to report.
        with contextlib.suppress(Exception):
            if (shown := printable_lines(message := record.getMessage(), "  ")) != message:
                record.msg, record.args = shown, ()
            if record.exc_info:
                record.exc_text = printable_lines("".join(traceback.format_exception(*record.exc_info)).rstrip())
        return record

    logging.setLogRecordFactory(printable_record)
    warnings.formatwarning = lambda *args, **kwargs: printable_lines(format_warning(*args, **kwargs))
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)
        warnings.formatwarning = format_warning


@contextlib.contextmanager
def printable_yaml() -> Iterator[None]:
    """Pass on the YAML that the block prints, in YAML's own escapes if need be, so that it still means the same."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        yield
    text = printed.getvalue()
    if printable_lines(text) != text:
        text = yaml.serialize(yaml.compose(text, yaml.SafeLoader), allow_unicode=False)
    sys.stdout.write(text)
