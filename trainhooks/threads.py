"""Work on threads that cannot keep the process alive."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial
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
    """Yield an ``in_thread`` for one call, which returns at once. A new thread would take the GIL first."""
    work: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()

    def hand_over(function: Callable[[], Any]) -> Future[Any]:
        work.put(function)
        return future

    try:
        future = in_thread(lambda: work.get()(), name)
        yield hand_over
    finally:
        work.put(lambda: None)


class Crew:
    """Up to ``size`` threads that share out some tasks. The one that calls ``finish`` counts among them."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._helpers: list[Future[None]] = []
        self._is_finishing = False

    def submit(self, task: Callable[[], object]) -> None:
        if self._is_finishing:
            self.finish()
        self._tasks.put(task)
        if len(self._helpers) + 1 < self.size:
            self._helpers.append(in_thread(partial(_work, self._tasks), "crew"))

    def finish(self) -> None:
        """Do what is left, and wait for the others. If a Ctrl-C ends that wait, the crew's next use takes it up."""
        self._is_finishing, helpers = True, self._helpers
        self._tasks.put(None)
        try:
            _work(self._tasks)
        finally:
            wait(helpers)
            self._tasks, self._helpers, self._is_finishing = queue.SimpleQueue(), [], False
        for helper in helpers:
            helper.result()


def _work(tasks: queue.SimpleQueue[Callable[[], object] | None]) -> None:
    try:
        while task := tasks.get():
            task()
    finally:
        tasks.put(None)
