"""Write a checkpoint's two files at once."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from trainhooks.storage.digest import WriteCancelledError

A = TypeVar("A")
B = TypeVar("B")


def side_by_side(first: Callable[[], A], second: Callable[[], B], cancelled: threading.Event) -> tuple[A, B]:
    """A failure or a Ctrl-C sets ``cancelled``, and both have stopped by the time that it is raised."""

    def stop_the_other(done: Future[Any]) -> None:
        if done.exception() is not None:
            cancelled.set()

    with ThreadPoolExecutor(2, thread_name_prefix="trainhooks-write") as pool:
        one, two = pool.submit(first), pool.submit(second)
        for future in (one, two):
            future.add_done_callback(stop_the_other)
        try:
            errors = [error for error in (one.exception(), two.exception()) if error is not None]
        except BaseException:
            cancelled.set()
            raise
    if errors:
        raise next((error for error in errors if not isinstance(error, WriteCancelledError)), errors[0])
    return one.result(), two.result()
