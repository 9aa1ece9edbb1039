"""A gloo group of our own, and how long its ranks wait for each other.

They wait for the job's own timeout. A save may rightly take longer than that, so a rank that is at work answers from a
thread with "not yet". The others wait on for as long as some rank's files keep moving.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from trainhooks.compat.process_groups import job_timeout
from trainhooks.errors import TrainhooksError
from trainhooks.storage import activity

log = logging.getLogger(__name__)

# Less than NCCL's ten minutes, so that the log has the cause before its watchdog ends the job.
_PATIENCE = timedelta(minutes=5)
_LONGEST_PULSE = 10.0
_REMEDY = "If it rightly needs longer, raise the timeout of init_process_group."


class RanksError(TrainhooksError):
    """The ranks lost each other, or are not doing the same thing."""


class Contact:
    """Each rank brings ``width`` numbers to a meeting. Once ``lost`` holds a cause, nothing is waited for again."""

    def __init__(self, width: int) -> None:
        timeout = job_timeout()
        self.group: dist.ProcessGroup | None = _new_group(timeout)
        self.timeout = timeout.total_seconds()
        self.lost: str | None = None
        # When a rank at work last said that its files move, on the monotonic clock.
        self.moved_at = 0.0
        self._width, self._depth, self._last_met = width, 0, time.monotonic()
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._pulse = threading.Thread(target=self._keep_answering, name="trainhooks-pulse", daemon=True)
        self._pulse.start()

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        """A meeting must follow."""
        if not self._depth:
            self._last_met = time.monotonic()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Sole use of the group, for a meeting and the collectives that follow it."""
        with self._lock:
            if self.group is None or not dist.is_initialized():
                raise RanksError(
                    "The process group is gone. Call destroy_process_group() after the Run's block, not within it."
                )
            if self.lost is not None:
                raise RanksError(self.lost)
            try:
                # gloo fills tensors on a thread of its own, which may not write to those of inference mode.
                with torch.inference_mode(False):
                    yield
            except RuntimeError as error:
                self.lost = (
                    f"Lost contact with another rank: no answer within the job's timeout of {self.timeout:g} s. "
                    f"It is stuck, or cannot be reached. {_REMEDY} ({error})"
                    if "timed out" in str(error).lower()
                    else f"Lost contact with another rank, whose own log says why. ({error})"
                )
                # Without the traceback, whose frames would keep the group and its sockets open.
                error.__traceback__ = None
                raise RanksError(self.lost) from None

    def meet(self, numbers: Sequence[int], waiting: Callable[[], str] | None) -> list[int]:
        """Within a ``turn``: the maxima, once every rank has come. ``waiting`` words a warning for a long wait."""
        began = time.monotonic()
        while True:
            gives_up = time.monotonic() - max(began, self.moved_at) > self.timeout
            if (maxima := self._exchange(numbers, waiting, gives_up=gives_up)) is not None:
                return maxima

    def close(self) -> None:
        self._closed.set()
        self._pulse.join(1)
        # With the last reference the sockets close, so that ranks which still wait for this one get an error.
        group, self.group = self.group, None
        # The user may have destroyed every group already.
        if group is not None and dist.is_initialized():
            with contextlib.suppress(ValueError):
                dist.destroy_process_group(group)

    def _keep_answering(self) -> None:
        pause = min(self.timeout / 8, _LONGEST_PULSE)
        while not self._closed.wait(pause):
            if self._depth:
                with contextlib.suppress(RanksError), self.turn():
                    if self._depth and time.monotonic() - self._last_met >= pause:
                        self._exchange(None, None, gives_up=False)

    def _exchange(
        self, numbers: Sequence[int] | None, waiting: Callable[[], str] | None, *, gives_up: bool
    ) -> list[int] | None:
        """Without ``numbers``, this rank is still at work. There are maxima only if none is."""
        at_work = numbers is None
        has_moved = at_work and activity.idle_seconds() < time.monotonic() - self._last_met
        own = [dist.get_rank() + 1 if at_work else 0, has_moved, gives_up, *(numbers or [0] * self._width)]
        self._last_met = time.monotonic()
        tensor = torch.tensor(own, dtype=torch.int64, device="cpu")
        work = dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group, async_op=True)
        if waiting is not None:
            with contextlib.suppress(RuntimeError):
                work.wait(_PATIENCE)
            if not work.is_completed():
                log.warning("%s", waiting())
        work.wait()
        last_at_work, any_moved, any_gives_up, *maxima = tensor.tolist()
        if any_moved:
            self.moved_at = time.monotonic()
        elif last_at_work and any_gives_up:
            self.lost = (
                f"Rank {last_at_work - 1} is stuck in a save, a load or a hook: it has read and written nothing for "
                f"the job's timeout of {self.timeout:g} s. Check its storage. {_REMEDY}"
            )
            raise RanksError(self.lost)
        return None if last_at_work else maxima


def _new_group(timeout: timedelta) -> dist.ProcessGroup:
    try:
        group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        remedy = (
            "After a restart, torchrun's store holds the dead ranks' addresses: use --rdzv-backend=c10d and set "
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1."
            if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
            else "Every rank must open the Run within the job's timeout. Where the hosts' names do not lead to the "
            "right network, set GLOO_SOCKET_IFNAME as you would NCCL_SOCKET_IFNAME."
        )
        raise RanksError(f"Could not connect the ranks over gloo ({error}). {remedy}") from error
    return group
