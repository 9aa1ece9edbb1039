"""What the audit has to tell the user: each thing once in a launch, from one rank."""

from __future__ import annotations

import logging
from collections.abc import Callable

from trainhooks.errors import UsageError
from trainhooks.ranks import Ranks

log = logging.getLogger(__name__)

_MAX_TOLD = 10
_WAY_OUT = "With audit='warn' the job carries on."


class Findings:
    def __init__(self, mode: object) -> None:
        # YAML reads a bare `off` as false.
        self.mode = "off" if mode is False else mode
        if self.mode not in ("warn", "error", "off"):
            raise UsageError(f"audit must be 'warn', 'error' or 'off', not {mode!r}.")
        # Every message of this rank's, by what it is about.
        self.messages: dict[str, str] = {}
        self._untold: dict[str, str] = {}
        self._told: set[str] = set()

    def add(self, subject: str, message: str) -> None:
        if subject not in self.messages:
            self.messages[subject] = self._untold[subject] = message

    def tell(self, message: str, fail: Callable[[str], None]) -> None:
        """For what one rank finds between two safe points. ``fail`` asks for an error at the next."""
        self.messages[message] = message
        if self.mode == "error":
            fail(f"{message} {_WAY_OUT}")
        elif self.mode == "warn":
            log.warning("%s", message)

    def announce(self, ranks: Ranks) -> str | None:
        """Log what any rank has newly found, or return it on every rank if it is to be an error. A collective."""
        if self.mode == "off" or not ranks.maximum([bool(self._untold)])[0]:
            return None
        own, self._untold = self._untold, {}
        merged = {subject: text for found in ranks.gather_all(own) for subject, text in found.items()}
        messages = [text for subject, text in merged.items() if subject not in self._told]
        self._told.update(merged)
        if len(messages) > _MAX_TOLD:
            messages[_MAX_TOLD:] = [f"The audit has found {len(messages) - _MAX_TOLD} more such attributes."]
        if self.mode == "error":
            return " ".join([*messages, _WAY_OUT]) if messages else None
        for message in messages if ranks.is_leader else ():
            log.warning("%s", message)
        return None
