"""One writer for a folder on S3: an object that names it, which a newer launch simply replaces."""

from __future__ import annotations

import contextlib
import email.utils
import json
import logging
import os
import re
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from trainhooks.errors import StorageError, TrainhooksError
from trainhooks.launch import reports
from trainhooks.storage import fences, file_lock
from trainhooks.storage.fences import Fence, FolderInUseError, TakenOverError
from trainhooks.storage.files import explained
from trainhooks.storage.paths import join
from trainhooks.storage.retries import cancelled_when, with_retries
from trainhooks.storage.s3_changes import change, probe_conditions
from trainhooks.storage.s3_client import Client

log = logging.getLogger(__name__)

LEASE_NAME = ".trainhooks.lease"
RENEWAL_SECONDS = 20.0
# Only tools wait for a lease to lapse. It stays its holder's, however old, until someone replaces it.
LAPSE_SECONDS = 90.0
_RELEASE_SECONDS = 3.0
# A restarted job takes a holder for dead once it has missed two renewals.
_OVERDUE_SECONDS, _WATCH_SECONDS = 2 * RENEWAL_SECONDS + 5, 1.0


@dataclass(frozen=True)
class _Holder:
    token: str
    owner: str
    silent_seconds: float
    written: float
    supervisor: object = None

    @property
    def is_live(self) -> bool:
        # On its own machine, a holder's death is known at once.
        has_died = file_lock.is_held(_sign_of_life(self.token), if_missing=None) is False
        return self.silent_seconds < LAPSE_SECONDS and not has_died


class Lease:
    def __init__(self, folder: str, client: Client) -> None:
        self._folder, self._client, self._path = folder, client, join(folder, LEASE_NAME)
        self._address = client.address(self._path)

    @contextlib.contextmanager
    def held(self, *, take_over: bool) -> Iterator[str]:
        token, owner = secrets.token_hex(16), file_lock.this_process()
        content = json.dumps({"token": token, "owner": owner, "supervisor": reports.supervisor()}).encode()
        if take_over and reports.is_restart():
            self._yield_to_successor()
        fence = Fence(self._folder, partial(self._make_way, token, take_over))
        with contextlib.ExitStack() as stack:
            stack.enter_context(fences.standing(fence))
            with contextlib.suppress(StorageError):
                stack.enter_context(file_lock.held(_sign_of_life(token), self._folder))
            with explained("write", self._path):
                self._write(fence, content)
                fence.ask = partial(self._confirm, token)
                stack.callback(self._release, fence, os.getpid())
                probe_conditions(self._client, fence, self._path, content)
            ended = threading.Event()
            renewals = threading.Thread(
                target=self._keep_renewing, args=(fence, content, ended), name="trainhooks-lease", daemon=True
            )
            renewals.start()
            stack.callback(renewals.join)
            stack.callback(ended.set)
            yield token

    def shared(self, token: str) -> contextlib.AbstractContextManager[None]:
        return fences.standing(Fence(self._folder, partial(self._confirm, token)))

    def is_live(self) -> bool | None:
        """None where there is no lease, as under a job of an earlier release."""
        holder = self._holder()
        return None if holder is None else holder.is_live

    def refuse_if_live(self) -> None:
        self._refuse(self._holder())

    def _holder(self) -> _Holder | None:
        with explained("read", self._path):
            return with_retries(self._read, self._address["Bucket"])

    def _read(self) -> _Holder | None:
        try:
            answer = self._client.send("get_object", **self._address)
        except FileNotFoundError:
            return None
        # By the store's clock alone.
        date = answer["ResponseMetadata"]["HTTPHeaders"].get("date")
        now = email.utils.parsedate_to_datetime(date).timestamp() if date else time.time()
        written = answer["LastModified"].timestamp()
        silent = max(now - written, 0)
        with contextlib.suppress(KeyError, RecursionError, TypeError, ValueError):
            fields = json.loads(answer["Body"])
            if re.fullmatch("[0-9a-f]{32}", fields["token"]) and str.isprintable(fields["owner"]):
                return _Holder(fields["token"], fields["owner"][:200], silent, written, fields.get("supervisor"))
        return _Holder("", "another process", silent, written)

    def _write(self, fence: Fence, content: bytes) -> None:
        change(self._client, fence, "put_object", {**self._address, "Body": content})

    def _yield_to_successor(self) -> None:
        """A job that was replaced while it hung or crashed has not heard of it. Its restart is no newer launch."""
        first = holder = self._holder()
        while first and holder and holder.supervisor != reports.supervisor() and holder.is_live:
            if holder.written != first.written:
                raise TakenOverError(
                    f"{self._folder} was taken over by a newer job: {holder.owner}. A restart leaves it to that one.",
                    holder.owner,
                )
            if holder.silent_seconds > _OVERDUE_SECONDS:
                return
            time.sleep(_WATCH_SECONDS)
            holder = self._holder()

    def _make_way(self, token: str, take_over: bool) -> None:
        # It is ours already if the answer to our own request was lost.
        if (holder := self._read()) is None or holder.token == token:
            return
        if not take_over:
            self._refuse(holder)
        elif holder.is_live:
            log.warning("Taking over %s from %s. If that job is still running, it stops.", self._folder, holder.owner)
        if file_lock.is_held(sign := _sign_of_life(holder.token), if_missing=None) is False:
            with contextlib.suppress(OSError):
                os.unlink(sign)

    def _refuse(self, holder: _Holder | None) -> None:
        if holder is not None and holder.is_live:
            raise FolderInUseError(
                f"{self._folder} is in use by a live job: {holder.owner}, last heard of {holder.silent_seconds:.0f} s "
                f"ago. Stop it first. One that was killed on another machine counts as live for {LAPSE_SECONDS:.0f} s.",
                holder.owner,
            )

    def _confirm(self, token: str) -> None:
        if (holder := self._read()) is not None and holder.token == token:
            return
        owner = holder.owner if holder else f"one that has ended since, unless {LEASE_NAME} was deleted by hand"
        raise TakenOverError(
            f"{self._folder} was taken over by a newer job: {owner}. This one writes nothing more there, and must not "
            "be started again while that one runs. If both are ranks of one job, initialize torch.distributed before "
            "entering the Run.",
            holder.owner if holder else "another process",
        )

    def _keep_renewing(self, fence: Fence, content: bytes, ended: threading.Event) -> None:
        while not ended.wait(RENEWAL_SECONDS):
            try:
                with cancelled_when(ended.is_set), explained("renew", self._path):
                    self._write(fence, content)
            except TakenOverError as error:
                log.warning("%s", error)
                return
            except TrainhooksError as error:
                log.debug("The lease was not renewed. %s", error)

    def _release(self, fence: Fence, process: int) -> None:
        """A lease that is left behind holds up no launch, so this is not worth a long wait."""
        if os.getpid() != process:  # A forked child that leaves the block has no say.
            return
        deadline = time.monotonic() + _RELEASE_SECONDS
        with (
            contextlib.suppress(TrainhooksError),
            cancelled_when(lambda: time.monotonic() > deadline),
            explained("remove", self._path),
        ):
            change(self._client, fence, "delete_object", self._address)


def _sign_of_life(token: str) -> str:
    return join(tempfile.gettempdir(), f"trainhooks-{token}.lock")
