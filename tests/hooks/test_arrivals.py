"""A signal is logged as it arrives, and nobody else's wakeup fd suffers for that."""

import asyncio
import contextlib
import ctypes
import logging
import multiprocessing
import os
import signal
import socket
import threading
import time

import pytest
import torch

import trainhooks as th


def opened(directory):
    return th.Run(directory, model=torch.nn.Linear(1, 1), hooks=[th.PreemptionHook()])


@contextlib.contextmanager
def preempted(directory):
    with pytest.raises(SystemExit, match="75"), opened(directory) as run:
        yield run
        run.step_end()


def arrivals(caplog):
    return [message.partition(".")[0] for message in caplog.messages if message.startswith("Got ")]


def wakeup_fd():
    signal.set_wakeup_fd(current := signal.set_wakeup_fd(-1))
    return current


def test_logged_while_the_main_thread_is_stuck_in_c(tmp_path, caplog):
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    held, seen = threading.Event(), []

    def hold_until_logged():
        libc.pthread_mutex_lock(mutex)
        held.set()
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        for _ in range(2000):
            if not arrivals(caplog):
                time.sleep(0.01)
        seen.extend(arrivals(caplog))
        libc.pthread_mutex_unlock(mutex)

    with preempted(tmp_path) as run:
        run.step_end()
        threading.Thread(target=hold_until_logged).start()
        held.wait()
        libc.pthread_mutex_lock(mutex)  # No signal interrupts this.
        signal.raise_signal(signal.SIGTERM)
    assert seen == arrivals(caplog) == ["Got SIGTERM at step 1"]
    assert {record.levelno for record in caplog.records if record.message.startswith("Got ")} == {logging.WARNING}
    assert wakeup_fd() == -1
    assert "trainhooks-signals" not in [thread.name for thread in threading.enumerate()]


def test_an_event_loop_keeps_its_signals_within_the_block_and_after(tmp_path, caplog):
    async def main():
        queue = asyncio.Queue()
        asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, queue.put_nowait, None)
        before = wakeup_fd()
        with opened(tmp_path):
            signal.raise_signal(signal.SIGWINCH)
            await asyncio.wait_for(queue.get(), 20)
        assert wakeup_fd() == before
        signal.raise_signal(signal.SIGWINCH)
        await asyncio.wait_for(queue.get(), 20)
        assert queue.empty()

    asyncio.run(main())
    assert arrivals(caplog) == []


def test_whoever_takes_the_fd_within_the_block_keeps_it(tmp_path, caplog):
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    with ours, theirs:
        with preempted(tmp_path):
            signal.set_wakeup_fd(theirs.fileno())
            signal.raise_signal(signal.SIGUSR1)
        assert signal.set_wakeup_fd(-1) == theirs.fileno()
        assert ours.recv(8) == bytes([signal.SIGUSR1])
    assert [text.split()[1] for text in arrivals(caplog)] == ["SIGUSR1"]


def test_an_earlier_fd_that_was_closed_is_not_mistaken_for_the_file_with_its_number(tmp_path):
    read, write = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(write)
    with preempted(tmp_path / "run"):
        other = os.open(tmp_path / "file", os.O_CREAT | os.O_WRONLY | os.O_NONBLOCK)
        os.dup2(other, write)
        signal.raise_signal(signal.SIGTERM)
    assert signal.set_wakeup_fd(-1) == -1
    assert (tmp_path / "file").read_bytes() == b""
    for descriptor in (read, write, other):
        os.close(descriptor)


def test_a_forked_childs_signal_is_not_the_parents(tmp_path, caplog):
    with opened(tmp_path):
        child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
        child.start()
        child.join()
    assert child.exitcode == -signal.SIGTERM
    assert arrivals(caplog) == []
