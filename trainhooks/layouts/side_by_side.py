"""Write a checkpoint's two files at once."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from trainhooks.storage.digest import WriteCancelledError
from trainhooks.threads import in_thread

A = TypeVar("A")
B = TypeVar("B")


def side_by_side(first: Callable[[], A], second: Callable[[], B], cancelled: threading.Event) -> tuple[A, B]:
    """A failure or a Ctrl-C sets ``cancelled``, and both have stopped by the time that it is raised."""

    def stop_the_other(done: Future[Any]) -> None:
        if done.exception() is not None:
            cancelled.set()

    one, two = in_thread(first, "write"), in_thread(second, "write")
    both: list[Future[Any]] = [one, two]
    try:
        for future in both:
            future.add_done_callback(stop_the_other)
        errors = [error for error in (one.exception(), two.exception()) if error is not None]
    except BaseException:
        cancelled.set()
        wait(both)
        raise
    if errors:
        raise next((error for error in errors if not isinstance(error, WriteCancelledError)), errors[0])
    return one.result(), two.result()
