import threading
from concurrent.futures import wait

import pytest
import torch

from trainhooks.tensors import copying
from trainhooks.tensors.equality import same_bits
from trainhooks.threads import Crew, waiting_thread


def sources():
    large, wide = torch.rand(4_300_001), torch.rand(300, 300, dtype=torch.cfloat)
    odd = torch.randint(256, ((256 << 10) + 1,), dtype=torch.uint8)
    return [large, large[3:], large[::2], wide.t(), wide.conj(), wide[:2], odd, odd[1:], torch.tensor(3)]


def blank(source):
    return torch.zeros_like(source.resolve_conj())


@pytest.mark.parametrize("threads", [1, 3])
def test_copies_that_are_shared_out_have_the_sources_bits(threads):
    pairs, crew = [(blank(source), source) for source in sources()], Crew(threads)
    copying.share_out(pairs, crew)
    crew.finish()
    assert all(same_bits(buffer, source.resolve_conj()) for buffer, source in pairs)


def test_a_single_copy_has_the_sources_bits_and_leaves_it_resizable():
    for source in sources():
        copying.copy(buffer := blank(source), source)
        assert same_bits(buffer, source.resolve_conj()) and source.untyped_storage().resizable()


def test_a_crew_raises_a_tasks_error_once_nothing_runs_and_can_be_used_again():
    crew, began, may_end, ended = Crew(2), threading.Event(), threading.Event(), []

    def fail():
        threading.Timer(0.05, may_end.set).start()
        raise OSError("the task")

    crew.submit(lambda: (began.set(), may_end.wait(60), ended.append("slow")))
    assert began.wait(60)
    crew.submit(fail)
    with pytest.raises(OSError, match="the task"):
        crew.finish()
    assert ended == ["slow"]
    crew.submit(lambda: ended.append("later"))
    crew.finish()
    assert ended == ["slow", "later"]


def test_a_waiting_thread_that_gets_no_work_ends():
    with pytest.raises(KeyError), waiting_thread("idle"):
        (thread,) = (item for item in threading.enumerate() if item.name == "trainhooks-idle")
        raise KeyError
    thread.join(60)
    assert not thread.is_alive()


def test_work_after_an_interrupted_wait_follows_the_work_before_it(monkeypatch):
    crew, began, may_end, ended = Crew(2), threading.Event(), threading.Event(), []

    def interrupted(helpers):
        monkeypatch.setattr("trainhooks.threads.wait", wait)
        raise KeyboardInterrupt

    monkeypatch.setattr("trainhooks.threads.wait", interrupted)
    crew.submit(lambda: (began.set(), may_end.wait(60), ended.append("slow")))
    assert began.wait(60)
    with pytest.raises(KeyboardInterrupt):
        crew.finish()
    threading.Timer(0.05, may_end.set).start()
    crew.submit(lambda: ended.append("later"))
    crew.finish()
    assert ended == ["slow", "later"]
