"""The bar that rank 0 shows on a terminal."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress
from torch import Tensor


@contextlib.contextmanager
def progress_bar(title: str, total: int | None, *, is_leader: bool) -> Iterator[Callable[[int, Tensor], None]]:
    """Gives a function that takes how much of ``total`` is done, and the latest loss."""
    if not (is_leader and sys.stderr.isatty()):
        yield lambda done, loss: None
        return
    # No refreshing thread: loader workers are forked while the bar is shown.
    bar = Progress(console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False)
    task, shown = bar.add_task(title, total=total), -math.inf

    def show(done: int, loss: Tensor) -> None:
        nonlocal shown
        if time.monotonic() - shown > 0.1:
            shown = time.monotonic()
            bar.update(task, completed=done, description=f"{title}  loss {loss.item():.4f}", refresh=True)

    with bar:
        yield show
