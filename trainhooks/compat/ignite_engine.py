"""What an Ignite engine keeps in private: its iterator, its place in the epoch, and its handlers."""

from __future__ import annotations

import contextlib
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ignite.engine import Engine
from ignite.handlers import EMAHandler, StateParamScheduler
from ignite.metrics import Metric

from trainhooks.compat.attributes import Attributes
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


def stateful_parts(engine: Engine, known: Collection[int], *, metrics: bool) -> dict[str, Any]:
    """The handlers and the objects on ``engine.state`` that hold state, named by class, but for the ``known`` ids."""
    handlers = [inspect.unwrap(entry[0]) for entries in engine._event_handlers.values() for entry in entries]
    owners = [getattr(handler, "__self__", handler) for handler in handlers]
    # create_supervised_trainer keeps its GradScaler on the state. The loader's place is the run's to keep.
    owners += [value for name, value in vars(engine.state).items() if name != "dataloader"]
    found, counts = {}, Counter[str]()
    for key, owner in {id(owner): owner for owner in owners}.items():
        part = None if key in known or (isinstance(owner, Metric) and not metrics) else _as_component(owner)
        if part is not None and id(part) not in known:
            name = type(owner).__name__
            counts[name] += 1
            found[name if counts[name] == 1 else f"{name} {counts[name]}"] = part
    return found


def _as_component(owner: Any) -> Any:
    if isinstance(owner, Metric | StateParamScheduler):
        # A metric's own state_dict gathers from every rank and may be incomplete. The scheduler's holds a function.
        return Attributes(owner)
    if isinstance(owner, EMAHandler):
        return owner.ema_model
    is_stateful = hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")
    return owner if is_stateful and not isinstance(owner, Engine | type) else None
