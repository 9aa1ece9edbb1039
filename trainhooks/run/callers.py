"""How the code that calls a ``Run`` is written, as far as its stack frames tell."""

from __future__ import annotations

import dis
import inspect
from types import FrameType

_OWN = ("callers", "early_code", "late_code", "loops", "position", "run")
_ON_THE_WAY = ("contextlib", *(f"trainhooks.run.{name}" for name in _OWN))


def is_script() -> bool:
    """Whether the caller is the user's own loop. An adapter knows its trainer's order of calls, and sees to it."""
    return _is_script(_callers()[0])


def is_generator() -> bool:
    return _hands_on(_callers()[0])


def fetches_by_call() -> bool:
    """Whether a script asks for this batch with ``next``. Unlike a ``for``, that may come in the middle of a step."""
    frame = next((frame for frame in _callers() if not _hands_on(frame)), None)
    if frame is None or not _is_script(frame):
        return False
    done = [item.opname for item in dis.get_instructions(frame.f_code) if item.offset <= frame.f_lasti]
    return "CALL" in done[-1]


def _callers() -> list[FrameType]:
    """The frames outside the run's own code, the nearest first."""
    frames, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") not in _ON_THE_WAY:
            frames.append(frame)
        frame = frame.f_back
    return frames


def _hands_on(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__next__"


def _is_script(frame: FrameType) -> bool:
    is_ours = str(frame.f_globals.get("__name__")).startswith("trainhooks.")
    return not is_ours and "-packages" not in frame.f_code.co_filename
