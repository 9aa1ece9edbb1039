"""The remote folders that this process holds a lease on. Every change below one is first checked against it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from trainhooks.errors import TrainhooksError


class FolderInUseError(TrainhooksError):
    """Another live job writes to the folder. ``owner`` gives that job's process, host and start."""

    def __init__(self, message: str, owner: str = "another process") -> None:
        super().__init__(message)
        self.owner = owner


class TakenOverError(FolderInUseError):
    """This job held the folder and no longer does. Starting it again would take the folder from its successor."""


@dataclass
class Fence:
    """``ask`` sends one request, and raises unless this job may still change the folder."""

    folder: str
    ask: Callable[[], None]
    lost: TakenOverError | None = None
    # The requests for which the store was found not to honour conditions.
    unconditional: set[str] = field(default_factory=set)

    def raise_if_lost(self) -> None:
        if self.lost is not None:
            raise TakenOverError(str(self.lost), self.lost.owner)

    def check(self) -> None:
        self.raise_if_lost()
        try:
            self.ask()
        except TakenOverError as error:
            self.lost = TakenOverError(str(error), error.owner)
            raise


_fences: dict[str, Fence] = {}


@contextlib.contextmanager
def standing(fence: Fence) -> Iterator[None]:
    # A write does not say whose it is, so one process cannot take over from itself.
    if _fences.setdefault(fence.folder, fence) is not fence:
        raise FolderInUseError(f"{fence.folder} is in use by a run that is still open in this process.", "this process")
    try:
        yield
    finally:
        del _fences[fence.folder]


def around(path: str) -> Fence | None:
    """The fence of the innermost held folder that is ``path`` or contains it."""
    found = [fence for fence in list(_fences.values()) if f"{path}/".startswith(f"{fence.folder}/")]
    return max(found, key=lambda fence: len(fence.folder), default=None)
