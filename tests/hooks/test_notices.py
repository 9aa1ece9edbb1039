"""Every hook here that runs is given the address of a mock on loopback."""

import socket
import time
from email.utils import formatdate

import pytest
from hydra import compose, initialize_config_module

import trainhooks as th
from tests.hooks.metadata import event, serving, until
from tests.journal.jobs import Do
from tests.training import Job, alarms, assert_same, names
from trainhooks.config import build_hooks
from trainhooks.hooks import clouds


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(clouds, "_POLL_SECONDS", 0.005)
    with serving() as service:
        yield service


def hook(cloud, service):
    return th.PreemptionHook(notices=cloud, notices_address=service.address)


def client(kind, service):
    return kind("127.0.0.1", service.server_port)


@pytest.mark.parametrize("cloud", ["aws", "gcp", "azure"])
def test_a_notice_saves_and_stops_and_no_proxy_is_used(tmp_path, service, cloud, monkeypatch, caplog):
    with serving() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, proxy.address if "http" in name.lower() else "")
        hooks = [Do(1, service.await_polls), Do(2, service.doom), hook(cloud, service)]
        assert Job(tmp_path / "b").train(2, hooks).exit_code == 75
    assert proxy.requests == []
    assert names(tmp_path / "b") == ["iter_2"]
    assert ["gives notice for this machine" in text for text in alarms(caplog)] == [True]
    assert "termination notice and saved at step 2" in caplog.text
    service.is_doomed, service.events = False, []
    assert_same(Job(tmp_path / "b").train(2, hooks[2:]).weights, Job(tmp_path / "a").train(2).weights)


def test_aws_keeps_its_token_until_it_expires(service):
    aws = client(clouds.Aws, service)
    assert [aws.notice(), aws.notice()] == [None, None]
    assert len(service.tokens) == 1
    service.tokens.clear()
    service.is_doomed = True
    assert aws.notice() == "stop at 2017-09-18T08:22:00Z"


def test_aws_without_tokens(service):
    aws, service.gives_tokens = client(clouds.Aws, service), False
    with pytest.raises(ValueError, match="hop limit"):
        aws.notice()
    service.needs_token = False
    assert aws.notice() is None
    service.is_doomed = True
    assert aws.notice()


@pytest.mark.parametrize(
    ("kind", "machine", "hours_ahead", "stops"),
    [
        *((kind, "pool_3", 0.1, True) for kind in ("Preempt", "Terminate", "Reboot", "Redeploy")),
        ("Freeze", "pool_3", 0.1, False),
        ("Preempt", "pool_30", 0, False),
        ("Redeploy", "pool_3", 7 * 24, False),
    ],
)
def test_azure_stops_only_for_the_near_end_of_this_machine(service, kind, machine, hours_ahead, stops):
    service.events = [event(kind, machine, NotBefore=formatdate(time.time() + 3600 * hours_ahead, usegmt=True))]
    assert bool(client(clouds.Azure, service).notice()) == stops
    assert {method for method, _ in service.requests} == {"GET"}


def test_azure_passes_over_the_reboot_that_it_came_back_from(service):
    azure, service.events = client(clouds.Azure, service), [event("Reboot", EventStatus="Started", NotBefore="")]
    assert [azure.notice(), azure.notice()] == [None, None]
    service.events.append(event("Redeploy", EventStatus="Started", NotBefore=""))
    assert azure.notice() == "Redeploy now"


@pytest.mark.parametrize("cloud", ["aws", "gcp", "azure"])
@pytest.mark.parametrize("answer", [(404, ""), (200, "[]"), (503, "")])
def test_a_wrong_answer_warns_once_and_polling_goes_on(tmp_path, service, cloud, answer, caplog):
    service.answer = lambda *request: answer

    def recover():
        del service.answer
        service.doom()

    assert Job(tmp_path).train(1, [Do(1, service.await_polls), Do(2, recover), hook(cloud, service)]).exit_code == 75
    assert [text.startswith("Cannot read") for text in alarms(caplog)] == [True, False]
    assert names(tmp_path) == ["iter_2"]


def test_a_service_that_refuses_or_never_answers_holds_nothing_up(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(clouds, "_POLL_SECONDS", 0.005)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        polling = th.PreemptionHook(notices="gcp", notices_address=f"127.0.0.1:{port.getsockname()[1]}")
        assert Job(tmp_path / "a").train(1, [Do(1, lambda: until(lambda: alarms(caplog))), polling]).exit_code is None
        port.listen()
        with Job(tmp_path / "b").open([polling]) as run:
            connection, _ = port.accept()
            run.step_end()
        with connection, pytest.raises(BlockingIOError):
            while connection.recv(4096, socket.MSG_DONTWAIT):  # It is still waiting for its answer.
                pass
    assert ["ConnectionRefusedError" in text for text in alarms(caplog) if "notices" in text] == [True]


def test_from_hydra(tmp_path, service):
    with initialize_config_module("trainhooks.configs", version_base="1.3"):
        keys = ["notices=gcp", f"notices_address={service.address}", "grace_seconds=25", "slurm_margin_seconds=null"]
        cfg = compose("trainhooks", ["hooks=[preemption]", *(f"hooks.preemption.{key}" for key in keys)])
    assert Job(tmp_path).train(1, [Do(1, service.doom), *build_hooks(cfg).values()]).exit_code == 75


class Narrower(th.PreemptionHook):
    def __init__(self, signals, exit_code, deadline_minutes):
        super().__init__(signals, exit_code, deadline_minutes)


def test_a_subclass_in_the_shipped_config_need_not_know_the_later_keys():
    with initialize_config_module("trainhooks.configs", version_base="1.3"):
        cfg = compose("trainhooks", [f"hooks.preemption._target_={__name__}.Narrower"])
    assert isinstance(build_hooks(cfg)["preemption"], Narrower)
    cfg.hooks.preemption.grace_seconds = 30
    with pytest.raises(th.UsageError, match="grace_seconds"):
        build_hooks(cfg)


@pytest.mark.parametrize(
    "arguments",
    [
        {"notices": "ec2"},
        {"notices": ["aws"]},
        {"notices_address": "127.0.0.1"},
        {"grace_seconds": 0},
        {"slurm_margin_seconds": "10"},
        *({"notices": "aws", "notices_address": text} for text in ("", 80, "https://[::1]", "[::1]:x", "[::1]/path")),
    ],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(th.UsageError, match=f"^{list(arguments)[-1]} "):
        th.PreemptionHook(**arguments)
