"""Ask a cloud's metadata service whether this machine is about to be taken away."""

from __future__ import annotations

import contextlib
import encodings.idna  # noqa: F401  Else the thread imports it, and a worker forked meanwhile can hang on that lock.
import http.client
import json
import logging
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from urllib.parse import urlsplit

from trainhooks.errors import UsageError
from trainhooks.wording import printable

log = logging.getLogger(__name__)

REASON = "termination notice"
# All three clouds serve it here.
_ADDRESS = "169.254.169.254"
_POLL_SECONDS = 1.0
_ANSWER_SECONDS = 2.0
_MAX_BYTES = 1 << 20


def host_and_port(address: object) -> tuple[str, int]:
    text = _ADDRESS if address is None else address
    with contextlib.suppress(ValueError):
        if isinstance(text, str) and text.isascii() and text.isprintable() and " " not in text:
            url = urlsplit(text if "://" in text else f"http://{text}")
            has_more = url.path.strip("/") or url.query or url.fragment or "@" in url.netloc
            if url.scheme == "http" and url.hostname and not has_more:
                return url.hostname, url.port or 80
    raise UsageError(f"notices_address must be a host and maybe a port, as in 'http://[::1]:8080', not {address!r}.")


class Cloud(ABC):
    name: str
    # The shortest notice that it gives.
    grace_seconds: float

    def __init__(self, host: str, port: int) -> None:
        self.host, self.port = host, port

    @abstractmethod
    def notice(self) -> str | None:
        """What is to happen to this machine, if anything is. Raises if the service does not say."""

    def _request(
        self, method: str, path: str, headers: Mapping[str, str], patience: float = _ANSWER_SECONDS
    ) -> tuple[int, str]:
        """``http.client`` uses no proxy and follows no redirect, so a token goes nowhere else."""
        with contextlib.closing(http.client.HTTPConnection(self.host, self.port, _ANSWER_SECONDS)) as connection:
            connection.request(method, path, headers=headers)
            connection.sock.settimeout(patience)
            with connection.getresponse() as response:
                return response.status, response.read(_MAX_BYTES).decode().strip()

    def _read(self, path: str, headers: Mapping[str, str], patience: float = _ANSWER_SECONDS) -> str:
        status, text = self._request("GET", path, headers, patience)
        if status != HTTPStatus.OK:
            raise ValueError(f"{path} gave status {status}")
        return text


class Aws(Cloud):
    name, grace_seconds = "AWS", 120.0
    _ACTION = "/latest/meta-data/spot/instance-action"
    _token: str | None = None

    def notice(self) -> str | None:
        status, text = self._ask()
        if status == HTTPStatus.UNAUTHORIZED and self._token is not None:
            self._token = None  # It has expired.
            status, text = self._ask()
        if status == HTTPStatus.OK:
            action = json.loads(text)
            return f"{action['action']} at {action.get('time')}"
        if status == HTTPStatus.UNAUTHORIZED and self._token is None:
            raise ValueError("it needs a token and gave none. In a container, raise the instance's hop limit to 2")
        if status != HTTPStatus.NOT_FOUND:
            raise ValueError(f"{self._ACTION} gave status {status}")
        if self._token is None:
            # That status means "no notice", but any other server would give it too.
            self._read("/latest/meta-data/instance-id", {})
        return None

    def _ask(self) -> tuple[int, str]:
        if self._token is None:
            # A token may not reach a container. Where the instance allows IMDSv1, none is needed.
            with contextlib.suppress(TimeoutError):
                lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
                status, text = self._request("PUT", "/latest/api/token", lifetime)
                self._token = text if status == HTTPStatus.OK else None
        headers = {} if self._token is None else {"X-aws-ec2-metadata-token": self._token}
        return self._request("GET", self._ACTION, headers)


class Gcp(Cloud):
    name, grace_seconds = "GCP", 30.0

    def notice(self) -> str | None:
        answer = self._read("/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"})
        if answer not in ("TRUE", "FALSE"):
            raise ValueError(f"it answered {answer[:80]!r}")
        return "preempted" if answer == "TRUE" else None


class Azure(Cloud):
    """It never approves an event, which would bring it forward for every machine that it names."""

    name, grace_seconds = "Azure", 30.0
    # The first request switches the service on, which may take two minutes.
    _FIRST_ANSWER_SECONDS = 130.0
    # The longest ordinary notice. Failing hardware is announced days ahead, and the job trains on until then.
    _LEAD_SECONDS = 15 * 60.0
    _machine = ""
    _past: frozenset[str] | None = None

    def notice(self) -> str | None:
        headers = {"Metadata": "true"}
        if not self._machine:
            # In a scale set, this is not the host name.
            name = self._read("/metadata/instance/compute/name?api-version=2021-02-01&format=text", headers)
            if not re.fullmatch(r"[\w.-]+", name):
                raise ValueError(f"it gave {name[:80]!r} as this machine's name")
            self._machine = name
        patience = self._FIRST_ANSWER_SECONDS if self._past is None else _ANSWER_SECONDS
        events = json.loads(self._read("/metadata/scheduledevents?api-version=2020-07-01", headers, patience))["Events"]
        restarts = [event for event in events if event["EventType"] in ("Reboot", "Redeploy")]
        if self._past is None:
            # The restart that the machine has just come back from may still be listed.
            self._past = frozenset(event["EventId"] for event in restarts if event["EventStatus"] == "Started")
        ends = [event for event in events if event["EventType"] in ("Preempt", "Terminate")]
        for event in [*ends, *(event for event in restarts if event["EventId"] not in self._past)]:
            if self._machine.casefold() not in map(str.casefold, event["Resources"]):
                continue
            when = event.get("NotBefore")
            if not when or event in ends or parsedate_to_datetime(when).timestamp() - time.time() <= self._LEAD_SECONDS:
                return f"{event['EventType']} {f'from {when}' if when else 'now'}"
        return None


CLOUDS: Mapping[str, type[Cloud]] = {"aws": Aws, "gcp": Gcp, "azure": Azure}


class Notices:
    """Polls on a thread, until ``reason`` is set. Nothing ever waits for that thread."""

    def __init__(self, cloud: Cloud) -> None:
        self.reason: str | None = None
        self._cloud, self._closed = cloud, threading.Event()
        threading.Thread(target=self._poll, name="trainhooks-notices", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _poll(self) -> None:
        cloud, has_warned = self._cloud, False
        while not self._closed.is_set():
            try:
                notice = cloud.notice()
            except Exception as error:  # An answer may have any shape, and none must end the polling.
                if not has_warned and not self._closed.is_set():
                    has_warned = True
                    log.warning(
                        "Cannot read %s's notices from %s, port %d (%s). Training and polling go on, but a "
                        "termination may be missed.",
                        *(cloud.name, cloud.host, cloud.port, printable(f"{type(error).__name__}: {error}")),
                    )
            else:
                if notice is not None and not self._closed.is_set():
                    log.warning("%s gives notice for this machine: %s.", cloud.name, printable(notice[:200]))
                    self.reason = f"{cloud.name}'s {REASON}"
                    return
            self._closed.wait(_POLL_SECONDS)
