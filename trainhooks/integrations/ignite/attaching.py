"""Check an engine, gather what holds its state, and have its ``run`` go through a ``Run``."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn

from ignite.engine import DeterministicEngine, Engine
from ignite.handlers import EMAHandler, ParamScheduler, StateParamScheduler
from ignite.metrics import Metric
from torch.nn import Module

from trainhooks import CheckpointProcessor, Hook, RollbackHook, Run, UsageError
from trainhooks.compat.ignite_engine import handlers_of
from trainhooks.compat.patches import replaced
from trainhooks.integrations.ignite.training import Training
from trainhooks.integrations.toolkit import Attributes, RunFactory, watched

_NOT_THE_USERS = ("builtins", "functools", "ignite", "trainhooks")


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
    mirror: str | os.PathLike[str] | None = None,
) -> None:
    """Give ``engine.run`` the saves, retention, automatic resume and preemption of a ``Run``, with its arguments.

    Handlers that hold state, on the engine or the ``evaluator``, are saved without being named. Hooks get each
    iteration's output, which is ``loss`` if it is one number, the engine's metrics as ``train/NAME``, and the
    evaluator's as ``val/NAME`` whenever it has run.
    """
    _check(engine, evaluator)
    objects = {"optimizer": optimizer, "lr_scheduler": lr_scheduler}
    objects |= {"components": components, "per_rank_components": per_rank_components}
    options = {"hooks": hooks, "processor": processor, "config": config, "background": background, "audit": audit}
    runs = RunFactory("ignite", directory, model=model, mirror=mirror, **objects, **options)
    groups = [item.values() if isinstance(item, Mapping) else [item] for item in objects.values()]
    known = {id(item) for group in (*groups, model.modules()) for item in group}

    def new_run(place: Any, state: Any) -> Run:
        found = _stateful_parts(engine, known, metrics=True)
        if evaluator is not None:
            parts = _stateful_parts(evaluator, known | set(map(id, found.values())), metrics=False)
            found |= {f"evaluator/{name}": part for name, part in parts.items()}
        # An averaged model's parameters are the same on all ranks. Its buffers and a metric's sums are not.
        shared = [name for name, part in found.items() if isinstance(part, Module) and not list(part.buffers())]
        models = {name: found.pop(name) for name in shared}
        # As the run's schedulers, they are what `override` acts on.
        schedulers = {name: found.pop(name) for name, part in list(found.items()) if isinstance(part, ParamScheduler)}
        given = lr_scheduler if isinstance(lr_scheduler, Mapping | None) else {"given": lr_scheduler}
        both = {**(given or {}), **{f"ignite/{name}": part for name, part in schedulers.items()}}
        common, own = {**models, "place": place}, {**found, "state": state, "others": watched(_other_parts(engine))}
        return runs.build(common, own, lr_scheduler=both if schedulers else lr_scheduler)

    plain_run = engine.run

    @functools.wraps(plain_run)
    def run(*args: Any, **kwargs: Any) -> Any:
        training = Training(
            engine, evaluator, new_run, rolls_back=any(isinstance(hook, RollbackHook) for hook in runs.hooks)
        )
        with replaced(engine, "set_data", _refuse_set_data), replaced(engine, "interrupt", _refuse_interrupt):
            return training.around(lambda: plain_run(*args, **kwargs))

    engine.run = run


def _stateful_parts(engine: Engine, known: Collection[int], *, metrics: bool) -> dict[str, Any]:
    """The handlers and the objects on ``engine.state`` that hold state, named by class, but for the ``known`` ids."""
    owners = [getattr(handler, "__self__", handler) for handler in handlers_of(engine)]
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


def _other_parts(engine: Engine) -> list[object]:
    """The user's own objects among the handlers and on ``engine.state`` that have no state dict."""
    owners = [getattr(handler, "__self__", handler) for handler in handlers_of(engine)]
    stored = Attributes(engine.state).state_dict()
    owners += [value for name, value in vars(engine.state).items() if name not in (*stored, "dataloader", "batch")]
    return [
        owner
        for owner in {id(owner): owner for owner in owners}.values()
        if _as_component(owner) is None and type(owner).__module__.partition(".")[0] not in _NOT_THE_USERS
    ]


def _as_component(owner: Any) -> Any:
    if isinstance(owner, Metric | StateParamScheduler):
        # A metric's own state_dict gathers from every rank and may be incomplete. The scheduler's holds a function.
        return Attributes(owner)
    if isinstance(owner, EMAHandler):
        return owner.ema_model
    is_stateful = hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")
    return owner if is_stateful and not isinstance(owner, Engine | type) else None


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
