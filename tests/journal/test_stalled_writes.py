"""A write of the journal that an object store leaves unanswered holds up nothing, and harms nothing when it lands."""

import threading
import time
import uuid

import pytest

from trainhooks import storage
from trainhooks.journal import writer
from trainhooks.journal.history import history_of
from trainhooks.journal.launches import read_launches
from trainhooks.journal.lines import Launched


@pytest.mark.parametrize("is_first_write", [False, True])
def test_a_save_goes_ahead_of_a_stalled_heartbeat(monkeypatch, caplog, is_first_write):
    directory, extend = f"memory://{uuid.uuid4()}/run", storage.extend
    stalled, answered, followed = threading.Event(), threading.Event(), []
    journal = writer.JournalWriter(
        directory, Launched(time.time(), 0, 0, "run", 1), (), followed.extend, is_idle=is_first_write
    )
    heart = threading.Thread(target=lambda: journal.write(durable=False), daemon=True)

    def stall_the_heart(*arguments, **more):
        if threading.current_thread() is heart:
            stalled.set()
            answered.wait()
        extend(*arguments, **more)

    def stored():
        (launch,) = read_launches(directory)
        return launch.last.ending, [row["step"] for row in history_of(launch, [launch])]

    monkeypatch.setattr(storage, "extend", stall_the_heart)
    monkeypatch.setattr(writer, "_PATIENCE", 0.01)
    journal.add(1, 0, {"loss": 1.0})
    heart.start()
    stalled.wait()
    journal.add(2, 0, {"loss": 0.5})
    journal.write(durable=True)
    assert stored() == (None, [1, 2])

    journal.close("preempted", "SIGTERM", wait=True)
    answered.set()
    heart.join()
    journal.write(durable=False)
    assert stored() == ("preempted", [1, 2])
    assert [row["step"] for row in followed] == [1, 2]
    assert not caplog.records
