"""Check an engine, gather what holds its state, and have its ``run`` go through a ``Run``."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from ignite.engine import DeterministicEngine, Engine
from torch.nn import Module

from trainhooks import CheckpointProcessor, Hook, Run, UsageError
from trainhooks.compat.ignite_engine import stateful_parts
from trainhooks.compat.patches import replaced
from trainhooks.integrations.ignite.training import Training


def attach(
    engine: Engine,
    directory: str | os.PathLike[str],
    *,
    model: Module,
    optimizer: Any = None,
    lr_scheduler: Any = None,
    evaluator: Engine | None = None,
    components: Mapping[str, Any] | None = None,
    per_rank_components: Mapping[str, Any] | None = None,
    hooks: Iterable[Hook] | Mapping[str, Hook] | None = None,
    processor: CheckpointProcessor | None = None,
    config: Any = None,
    background: bool = True,
    audit: str = "warn",
) -> None:
    """Give ``engine.run`` the saves, retention, automatic resume and preemption of a ``Run``, with its arguments.

    Handlers that hold state, on the engine or the ``evaluator``, are saved without being named. Hooks get the
    engine's metrics as ``train/NAME``, and the evaluator's as ``val/NAME`` whenever it has run.
    """
    _check(engine, evaluator)
    if isinstance(hooks, Iterable) and not isinstance(hooks, Mapping):
        hooks = list(hooks)
    objects: dict[str, Any] = {"model": model, "optimizer": optimizer, "lr_scheduler": lr_scheduler}
    with_objects: Any = functools.partial(
        Run, **objects, hooks=hooks, processor=processor, background=background, audit=audit
    )
    # A Run that is never entered touches nothing, and refuses bad arguments here and not deep within the engine.
    folder = with_objects(directory, components=components, per_rank_components=per_rank_components).directory
    shared, own = dict(components or {}), dict(per_rank_components or {})
    if taken := [name for name in (*shared, *own) if name.partition("/")[0] == "ignite"]:
        raise UsageError(f"The component name {taken[0]!r} is kept for Ignite's own state. Choose another.")
    groups = [item if isinstance(item, Mapping) else {"": item} for item in (optimizer, lr_scheduler, shared, own)]
    known = {id(item) for group in groups for item in group.values()} | set(map(id, model.modules()))

    def new_run(place: Any, state: Any) -> Run:
        found = {f"ignite/{name}": part for name, part in stateful_parts(engine, known, metrics=True).items()}
        if evaluator is not None:
            parts = stateful_parts(evaluator, known | set(map(id, found.values())), metrics=False)
            found |= {f"ignite/evaluator/{name}": part for name, part in parts.items()}
        # An averaged model is the same on all ranks. A metric's sums are not, and the rest is small.
        models = {name: found.pop(name) for name, part in list(found.items()) if isinstance(part, Module)}
        run: Run = with_objects(
            folder,
            components={**shared, **models, "ignite": place},
            per_rank_components={**own, **found, "ignite/state": state},
            config=config,
        )
        return run

    plain_run = engine.run

    @functools.wraps(plain_run)
    def run(*args: Any, **kwargs: Any) -> Any:
        with replaced(engine, "set_data", _refuse_set_data), replaced(engine, "interrupt", _refuse_interrupt):
            return Training(engine, evaluator, model, new_run).around(lambda: plain_run(*args, **kwargs))

    engine.run = run


def _check(engine: object, evaluator: object) -> None:
    if not isinstance(engine, Engine) or not isinstance(evaluator, Engine | None) or engine is evaluator:
        raise UsageError("attach takes the ignite.engine.Engine that trains, and as evaluator another one or None.")
    if isinstance(engine, DeterministicEngine):
        raise UsageError(
            "A DeterministicEngine seeds and skips batches by itself, which would undo the resume. "
            "Use a plain Engine, or deterministic=False: attach makes that one resume exactly."
        )
    if "run" in vars(engine):
        raise UsageError("This engine's run is replaced already. Call attach once, and give it all the hooks.")


def _refuse_set_data(data: object) -> NoReturn:
    raise UsageError(
        "A resume could not repeat engine.set_data. Give engine.run one iterable, whose __iter__ chooses the data "
        "by engine.state.epoch."
    )


def _refuse_interrupt() -> NoReturn:
    raise UsageError(
        "engine.interrupt would leave the run open. To save and stop, call context.request_stop(exit_code=...) "
        "from a trainhooks hook, or send the process SIGTERM."
    )
