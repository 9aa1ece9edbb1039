"""Agreement across the processes of a job, over a CPU group of our own so that it never waits on a GPU.

Every operation opens with the same small collective, a roll call, which says who has failed and who is doing what.
So a rank that fails, wherever the others are, meets them there; and ranks out of step get an error, where gloo would
hang or abort.
"""

from __future__ import annotations

import contextlib
import enum
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, TypeVar, cast

import torch
import torch.distributed as dist

from trainhooks.errors import TrainhooksError, UsageError
from trainhooks.ranks.contact import Contact, RanksError
from trainhooks.storage import activity

log = logging.getLogger(__name__)

T = TypeVar("T")

_CHUNK = 32 << 20
_VALUES = 4


class _Operation(enum.IntEnum):
    TOGETHER = enum.auto()
    MAXIMUM = enum.auto()
    MEET = enum.auto()
    GATHER_ALL = enum.auto()
    GATHER = enum.auto()
    BROADCAST = enum.auto()
    COPY = enum.auto()


@dataclass(frozen=True)
class _Failure:
    """An error as it travels. Only our own classes do: another rank may be unable to import or build the user's."""

    kind: type[TrainhooksError]
    message: str
    errno: int | None
    attributes: dict[str, Any]

    @classmethod
    def of(cls, error: Exception) -> _Failure:
        ours = [kind for kind in type(error).__mro__ if kind.__module__.startswith("trainhooks.")]
        kind = next((kind for kind in ours if issubclass(kind, TrainhooksError)), TrainhooksError)
        if kind is type(error):
            public = {name: value for name, value in vars(error).items() if not name.startswith("_")}
            return cls(kind, str(error), getattr(error, "errno", None), public)
        return cls(kind, f"{type(error).__name__}: {error}", getattr(error, "errno", None), {})

    def error(self, rank: int) -> TrainhooksError:
        message = f"On rank {rank}: {self.message}"
        if issubclass(self.kind, OSError):
            return self.kind(self.errno, message)
        # Not called: a subclass may take more than a message.
        error = self.kind.__new__(self.kind, message)
        vars(error).update(self.attributes)
        return error


def current_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


class Ranks:
    """This process among its peers. Every method is a collective, and costs nothing in a job of one process."""

    def __init__(self, contact: Contact | None = None) -> None:
        self._contact = contact
        self._roll_calls = 0
        self.rank = 0 if contact is None else dist.get_rank()
        self.world_size = 1 if contact is None else dist.get_world_size()
        self.leader = 0

    @property
    def timeout(self) -> float:
        """The job's, in seconds. A single process has none."""
        return math.inf if self._contact is None else self._contact.timeout

    @property
    def idle_seconds(self) -> float:
        """For how long no file has moved, here or on a rank that is at work. Local, and safe on any thread."""
        elsewhere = math.inf if self._contact is None else time.monotonic() - self._contact.moved_at
        return min(activity.idle_seconds(), elsewhere)

    @property
    def lost(self) -> str | None:
        """Why these ranks can no longer meet, if they cannot. Local, and safe on any thread."""
        return None if self._contact is None else self._contact.lost

    @property
    def is_leader(self) -> bool:
        """Whether this is the rank that writes."""
        return self.rank == self.leader

    @classmethod
    @contextlib.contextmanager
    def connect(cls, writes: Callable[[int], bool]) -> Iterator[Ranks]:
        """A new group of all ranks, led by the one for which ``writes`` is true. A group serves one thread."""
        initialized = dist.is_available() and dist.is_initialized()
        if not initialized and os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1"):
            raise UsageError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but torch.distributed is not initialized, so every process "
                "believes that it is rank 0. Call init_process_group() first; on CPUs, Accelerator needs cpu=True."
            )
        contact = Contact(3 + _VALUES) if initialized and dist.get_world_size() > 1 else None
        ranks = cls(contact)
        try:
            writers = [rank for rank, wrote in enumerate(ranks.gather_all(bool(writes(ranks.rank)))) if wrote]
            if len(writers) != 1:
                raise UsageError(f"should_save_on_rank must be true for exactly one rank, and is true for {writers}.")
            ranks.leader = writers[0]
            yield ranks
        finally:
            if contact is not None:
                contact.close()

    def maximum(self, values: Sequence[int]) -> Sequence[int]:
        """Of up to four numbers, in one collective."""
        return values if self.world_size == 1 else self._roll_call(_Operation.MAXIMUM, values)

    def meet(self, values: Sequence[int], waiting: Callable[[], str]) -> Sequence[int]:
        """``maximum`` at a point in the user's loop. ``waiting`` words a warning for when the others are very late."""
        return values if self.world_size == 1 else self._roll_call(_Operation.MEET, values, waiting=waiting)

    def gather_all(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        with self._after_roll_call(_Operation.GATHER_ALL):
            return self._all_gather(value)

    def gather(self, value: T) -> list[T]:
        """Every rank's value on the leader, and an empty list elsewhere."""
        values = [value] * self.world_size if self.is_leader else None
        if self.world_size > 1:
            with self._after_roll_call(_Operation.GATHER):
                dist.gather_object(None if self.is_leader else value, values, self.leader, self._group)
            if values is not None:
                values[self.rank] = value
        return values or []

    def broadcast(self, value: T) -> T:
        """The leader's value."""
        box = [value]
        if self.world_size > 1:
            with self._after_roll_call(_Operation.BROADCAST):
                dist.broadcast_object_list(box, self.leader, self._group)
        return box[0]

    def together(self, action: Callable[[], T]) -> T:
        """Run ``action`` on every rank and return the local result. If it fails on any rank, it raises on all.

        ``action`` may itself use these ranks.
        """
        if self._contact is None:
            return action()
        before = self._roll_calls
        try:
            with self._contact.at_work():
                result = action()
        except Exception as error:
            # An error from the latest roll call within the action is one that every rank has already.
            if self._roll_calls > before and getattr(error, "_known_to_all", None) == (id(self), self._roll_calls):
                raise
            try:
                self._roll_call(_Operation.TOGETHER, error=error)
            except RanksError as lost:
                # Our own error says more than that the others have gone.
                self._known_to_all(error)
                log.warning("%s", lost)
            raise
        self._roll_call(_Operation.TOGETHER)
        return result

    def on_leader(self, action: Callable[[], T]) -> T:
        """Run ``action`` on the leader alone, and give every rank its result or its error."""
        return cast(T, self.broadcast(self.together(lambda: action() if self.is_leader else None)))

    def copy_file(self, file: BinaryIO | None, size: int) -> None:
        """Send the leader's file into the file of each other rank that gives one, and rewind it."""
        buffer = torch.empty(min(size, _CHUNK), dtype=torch.uint8, device="cpu")

        def transfer(part: torch.Tensor, start: int, *, reading: bool) -> None:
            if file is not None and reading == self.is_leader:
                file.seek(start)
                (cast(Any, file).readinto if reading else file.write)(part.numpy().data)
                file.seek(0)

        for start in range(0, size, _CHUNK):
            part = buffer[: size - start]
            self.together(partial(transfer, part, start, reading=True))
            with self._after_roll_call(_Operation.COPY):
                dist.broadcast(part, self.leader, self._group)
            self.together(partial(transfer, part, start, reading=False))

    def collect_file(self, file: BinaryIO | None, size: int, sender: int) -> None:
        """Append the file of ``sender`` to the leader's. The other ranks give none."""
        buffer = torch.empty(0 if file is None else min(size, _CHUNK), dtype=torch.uint8, device="cpu")
        for start in range(0, size, _CHUNK):
            part = buffer[: size - start]
            if self.rank == sender:
                cast(Any, file).readinto(part.numpy().data)
            with self._after_roll_call(_Operation.COPY):
                if self.rank == sender:
                    dist.send(part, self.leader, self._group)
                elif self.is_leader:
                    dist.recv(part, sender, self._group)
            if self.is_leader:
                cast(Any, file).write(part.numpy().data)

    @property
    def _group(self) -> dist.ProcessGroup | None:
        """Never put in a variable, which the traceback of an error would keep, and with it the group's sockets."""
        return None if self._contact is None else self._contact.group

    @contextlib.contextmanager
    def _after_roll_call(self, operation: _Operation) -> Iterator[None]:
        with self._turn():
            self._roll_call(operation)
            yield

    def _roll_call(
        self,
        operation: _Operation,
        values: Sequence[int] = (),
        *,
        error: Exception | None = None,
        waiting: Callable[[], str] | None = None,
    ) -> list[int]:
        """The maximum of ``values``, or the first failed rank's error. It returns if that is the given ``error``."""
        assert self._contact is not None
        self._roll_calls += 1
        numbers = [error is not None, operation, -operation, *values, *[0] * (_VALUES - len(values))]
        own = None if error is None else _Failure.of(error)
        with self._turn():
            failed, highest, lowest, *maxima = self._contact.meet(numbers, waiting)
            failures = self._all_gather(own) if failed else []
        if failed:
            rank, first = next((rank, failure) for rank, failure in enumerate(failures) if failure)
            if error is None or own is None or (own.kind, own.message) != (first.kind, first.message):
                # Every rank must see the same kind of error, to take the same path after it.
                raise self._known_to_all(first.error(rank)) from error
            self._known_to_all(error)
        elif highest != -lowest:
            message = "The ranks are out of step. Every rank must make the same calls on a Run or a processor."
            raise self._known_to_all(RanksError(message))
        return maxima[: len(values)]

    def _all_gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        with self._turn():
            dist.all_gather_object(values, value, self._group)
        return values

    def _known_to_all(self, error: Exception) -> Exception:
        vars(error)["_known_to_all"] = id(self), self._roll_calls
        return error

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        assert self._contact is not None
        try:
            with self._contact.turn():
                yield
        except RanksError as error:
            self._known_to_all(error)
            raise
