"""Tell the caller's ``progress`` callback how far a tool has come."""

from __future__ import annotations

from collections.abc import Callable

from trainhooks.errors import UsageError

# It gets the stage's label, the amount done, and the total amount if that is known.
OnProgress = Callable[[str, float, float | None], object] | None


def counter(progress: OnProgress, label: str, total: float | None = None) -> Callable[[float], None]:
    """Announce a stage, and return a function that adds to the amount done."""
    if progress is not None and not callable(progress):
        raise UsageError(f"progress= takes a function of (label, done, total), not {progress!r}.")
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done
        done += amount
        if progress is not None:
            progress(label, done, total)

    advance(0)
    return advance
