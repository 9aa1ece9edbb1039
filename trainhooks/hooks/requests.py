"""What hooks have asked of a run: its plan, fixed before it starts, and the requests since the last safe point."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from trainhooks.folder.retention import Policy
from trainhooks.formats.manifest import Ranking, Retention

# The argument of the KeyboardInterrupt by which a second Ctrl-C asks to leave without waiting for a save.
ABORT = "Aborted by a second Ctrl-C."


def is_abort(error: BaseException | None) -> bool:
    return isinstance(error, KeyboardInterrupt) and error.args == (ABORT,)


@dataclass(frozen=True)
class SaveRequest:
    """None leaves the choice to other requests for the same save."""

    reason: str
    pinned: bool = False
    optimizers: bool | None = None
    tolerated: int | None = None


@dataclass(frozen=True)
class StopRequest:
    reason: str
    exit_code: int | None


@dataclass(frozen=True)
class FailRequest:
    problem: str


@dataclass(frozen=True)
class RollbackRequest:
    reason: str
    limit: int
    step: int


@dataclass(frozen=True)
class StartPolicy:
    """``LoadCheckpointHook`` describes each field."""

    resume: bool | Literal["must"] = True
    resume_from: str | None = None
    load_all_state: bool = True
    strict: bool = True
    initializer: Callable[..., Any] | None = None
    initialize_after_preemption: bool | None = None
    override: tuple[str, ...] = ()


@dataclass
class Wishes:
    """``HookContext`` writes these, and the run reads them."""

    requests: list[SaveRequest | StopRequest | FailRequest | RollbackRequest] = field(default_factory=list)
    last_calls: list[Callable[[], None]] = field(default_factory=list)
    replay_calls: list[Callable[[], None]] = field(default_factory=list)
    followers: list[Callable[[list[dict[str, Any]]], None]] = field(default_factory=list)
    rules: Retention = field(default_factory=Retention)
    policy: Policy | None = None
    start: StartPolicy | None = None
    restore_best: Ranking | None = None
    # Once the run has started, the five above can no longer change.
    has_started: bool = False
