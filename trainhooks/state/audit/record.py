"""One rank's findings as a checkpoint holds them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainhooks.errors import FormatError
from trainhooks.state.audit.forms import Form
from trainhooks.state.audit.survey import Path, describe
from trainhooks.tensors.fingerprints import local_fingerprint


@dataclass(frozen=True)
class Record:
    """docs/format.md describes each field."""

    stored: Sequence[tuple[Path, Form, bool]] = ()
    epoch_generators: Sequence[tuple[Path, Form]] = ()
    rebuilt: Sequence[tuple[Path, Any]] = ()
    lost: Sequence[tuple[Path, str]] = ()
    settings: Sequence[tuple[Path, Any]] = ()


def parse(tree: Mapping[str, Any], name: str) -> Record:
    try:
        record = Record(**tree)
        for entries, width in zip(vars(record).values(), (3, 2, 2, 2, 2), strict=True):
            for entry in entries:
                if len(entry) != width or type(entry[0]) is not tuple:
                    raise ValueError("an entry has the wrong fields")
                hash(entry[0])
                describe(entry[0])
        if not all(type(form) is tuple and type(form[0]) is str for _, form, _ in record.stored):
            raise ValueError("a value does not begin with its kind")
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(f"The attributes that the audit stored in {name} cannot be read ({error!r}).") from error
    return record


def shared_by(records: Sequence[Record]) -> Record:
    """For a rank that the saved job lacked: what all of its ranks agreed on, such as which layers are frozen."""
    prints = [{path: local_fingerprint(form) for path, form, _ in record.stored} for record in records]
    return Record(
        [
            (path, form, is_new)
            for path, form, is_new in records[0].stored
            if all(other.get(path) == prints[0][path] for other in prints)
            and not path[0].startswith("per_rank_components")
            # One rank's generator does not show whether the script seeds each rank differently.
            and (len(records) > 1 or form[0] != "generator")
        ]
    )
