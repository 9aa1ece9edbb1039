"""Keep DataLoader workers alive through the signals that ask the trainer to save and stop.

A worker cannot tell by the signal whether it should go: torch and multiprocessing dismiss it with SIGTERM too. So
each worker shares one byte with the trainer, and `terminate()` sets that byte before it signals.
"""

import logging
import multiprocessing
import os
import signal
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from multiprocessing.sharedctypes import RawValue
from typing import Any

import psutil
from torch.utils.data._utils import signal_handling

logger = logging.getLogger(__name__)

_SHIELDED, _DISMISSED, _EXPOSED = range(3)
_WORKER_MODULES = ("torch.utils.data.", "torchdata.")
_SECONDS_BEFORE_KILL = 2.0
_DISMISSALS = 10


@contextmanager
def shielded_workers(signals: Collection[int], *, signalled: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Have the loader workers that start within the block survive `signals`. Other children are not affected.

    They stay shielded after a block in which the job was `signalled`: a busy worker may have yet to run its handler.
    """
    _warn_of_running_workers()
    shield = _Shield(frozenset(signals))
    original = BaseProcess.start

    def start(process: Any) -> None:
        if shield.is_up and _is_loader_worker(process):
            shield.start(process, original)
        else:
            original(process)

    BaseProcess.start = start  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        shield.is_up = False
        if not signalled():
            shield.expose()
        # Whoever has wrapped it since keeps their wrapper; ours then only passes the call on.
        if BaseProcess.start is start:
            BaseProcess.start = original  # type: ignore[method-assign]


class _Shield:
    def __init__(self, signals: frozenset[int]) -> None:
        self.is_up = True
        self._signals = signals
        self._orders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._warned = False

    def start(self, process: Any, start: Callable[[Any], None]) -> None:
        order = RawValue("b", _SHIELDED)
        process._target = partial(_run_worker, process._target, self._signals, order)
        # The child inherits the mask, which covers it until its handlers are in place. A fork server would keep
        # the mask for all its later children.
        held = () if self._uses_fork_server(process) else self._signals
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, held)
        try:
            start(process)
            # On the Popen, because that is what multiprocessing calls at the interpreter's exit.
            process._popen.terminate = partial(_dismiss, weakref.ref(process._popen), order)
            self._orders[process._popen] = order
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def expose(self) -> None:
        for order in list(self._orders.values()):
            if order.value == _SHIELDED:
                order.value = _EXPOSED

    def _uses_fork_server(self, process: Any) -> bool:
        if (process._start_method or multiprocessing.get_start_method()) != "forkserver":
            return False
        if not self._warned:
            self._warned = True
            logger.warning(
                "These loader workers depend on a fork server, which a signal to the whole job ends before the "
                "checkpoint is saved. Give the loader multiprocessing_context='fork' or 'spawn'."
            )
        return True


def _is_loader_worker(process: Any) -> bool:
    target = getattr(process, "_target", None)
    return getattr(target, "__name__", "") == "_worker_loop" and target.__module__.startswith(_WORKER_MODULES)


def _run_worker(loop: Callable[..., None], signals: frozenset[int], order: Any, *args: Any, **kwargs: Any) -> None:
    handling: Any = signal_handling
    install_torch_handlers = handling._set_worker_signal_handlers

    def handle(number: int, frame: object) -> None:
        if order.value == _DISMISSED:
            os._exit(0)  # Any other status makes torch raise in the trainer.
        if order.value == _EXPOSED:
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def install_handlers() -> None:
        install_torch_handlers()
        for number in signals:
            signal.signal(number, handle)
            signal.siginterrupt(number, False)  # A decoder's read() must not fail with EINTR.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)

    # The loop begins by installing torch's SIGTERM handler, so ours must follow it. This is the worker's own copy.
    handling._set_worker_signal_handlers = install_handlers
    loop(*args, **kwargs)


def _dismiss(reference: Callable[[], Any], order: Any) -> None:
    popen = reference()
    order.value = _DISMISSED
    # A signal that comes just as the worker begins to wait for an index does not end that wait, and a second one does.
    for _ in range(_DISMISSALS):
        type(popen).terminate(popen)
        if popen.wait(_SECONDS_BEFORE_KILL / _DISMISSALS) is not None:
            return
    # A Python handler never runs in a worker that is stuck in native code.
    popen.kill()


def _warn_of_running_workers() -> None:
    for child in multiprocessing.active_children():
        with suppress(psutil.Error):
            if psutil.Process(child.pid).name() == "pt_data_worker":
                logger.warning(
                    "Loader workers that were started before the run are not protected: a signal to the whole job "
                    "ends them before the checkpoint is saved. First iterate over that loader inside the Run block."
                )
                return
