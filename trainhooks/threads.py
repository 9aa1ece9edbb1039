"""Work on a thread that cannot keep the process alive."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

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


@contextlib.contextmanager
def waiting_thread(name: str) -> Iterator[Callable[[Callable[[], Any]], Future[Any]]]:
    """Yield an ``in_thread`` for one call, which returns at once. Starting a thread would wait for it to let go."""
    work: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()

    def hand_over(function: Callable[[], Any]) -> Future[Any]:
        work.put(function)
        return future

    try:
        future = in_thread(lambda: work.get()(), name)
        yield hand_over
    finally:
        work.put(lambda: None)
