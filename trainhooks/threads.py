"""Work on a thread that cannot keep the process alive."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(function: Callable[[], T], name: str) -> Future[T]:
    """Python joins an executor's threads as it exits, and so would wait for ever for one on a dead disk."""
    future: Future[T] = Future()
    # Taken out by the thread, so that what the function refers to is freed before its result is known.
    waiting = [function]

    def run() -> None:
        try:
            result = waiting.pop()()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    threading.Thread(target=run, name=f"trainhooks-{name}", daemon=True).start()
    return future
