"""What an Ignite engine keeps in private: its iterator, its place in the epoch, and its handlers."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from ignite.engine import Engine

from trainhooks.compat.patches import replaced


@contextlib.contextmanager
def intercepted(engine: Engine, fire: Callable[..., None], begin_pass: Callable[[], Iterator[Any]]) -> Iterator[None]:
    """``fire(handlers, event, *arguments)`` comes around all of an event's handlers, which no handler can do.

    ``begin_pass`` takes the place of ``iter(data)``, so that ``state.dataloader`` stays the user's own object.
    """
    original = engine._fire_event

    def fire_event(event: Any, *args: Any, **kwargs: Any) -> None:
        fire(lambda: original(event, *args, **kwargs), event, *args)

    def set_up_iterator() -> None:
        engine._dataloader_iter = begin_pass()

    with replaced(engine, "_fire_event", fire_event), replaced(engine, "_setup_dataloader_iter", set_up_iterator):
        yield


def carry_on(engine: Engine, batches: Iterator[Any], done_in_epoch: int) -> None:
    """Have the epoch that is starting draw from ``batches``, and count from ``done_in_epoch``."""
    engine._dataloader_iter, engine._init_iter = batches, done_in_epoch


def handlers_of(engine: Engine) -> list[Any]:
    return [inspect.unwrap(entry[0]) for entries in engine._event_handlers.values() for entry in entries]
