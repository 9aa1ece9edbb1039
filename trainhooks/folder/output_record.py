"""Our record of what we have put in an output folder."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field

from trainhooks import storage
from trainhooks.errors import MissingFileError
from trainhooks.folder import sealed
from trainhooks.storage.local import is_symlink

RECORD_NAME = ".trainhooks.json"


@dataclass(frozen=True)
class Contents:
    """The files that are ours, the checkpoint that they came from, and the weights' digest once all is in place."""

    files: tuple[str, ...] = ()
    checkpoint: str | None = None
    created_ns: int | None = None
    weights: str | None = None
    digest: storage.Digest | None = None
    reader: str | None = None
    # In place of ``weights`` and ``digest``: the files that a processor's output kernels made.
    derived: Mapping[str, storage.Digest] = field(default_factory=dict)
    # The processor's ``output_from``, if the weights are a component's and not the model's own.
    component: str | None = None

    @property
    def main_weights(self) -> str | None:
        return next(iter(self.derived), self.weights)

    @property
    def digests(self) -> Mapping[str, storage.Digest]:
        return {self.weights: self.digest} if self.weights and self.digest else self.derived


# A record that cannot be read still shows that the folder is ours.
DAMAGED = Contents(created_ns=-1)


def present_in(folder: str, names: Collection[str]) -> set[str]:
    entries = set(storage.names(folder))
    return {name for name in names if name in entries or ("/" in name and storage.kind(storage.join(folder, name)))}


def stays_inside(folder: str, name: str) -> bool:
    """Whether no folder on the way to ``name`` is a symbolic link."""
    parts = name.split("/")[:-1]
    return not any(is_symlink(storage.join(folder, *parts[: count + 1])) for count in range(len(parts)))


def write_contents(folder: str, held: Contents) -> None:
    # An earlier release takes a record with a field that it does not know for a damaged one.
    fields = {name: value for name, value in asdict(held).items() if name not in ("derived", "component") or value}
    sealed.write(storage.join(folder, RECORD_NAME), fields)


def read_contents(folder: str) -> Contents:
    """The folder's record. One that is missing or damaged lists no files and vouches for no weights."""
    try:
        fields = sealed.read(storage.join(folder, RECORD_NAME))
    except MissingFileError:
        return Contents()
    if fields is None:
        return DAMAGED
    try:
        digest = storage.Digest(**fields["digest"]) if fields["digest"] else None
        derived = {name: storage.Digest(**value) for name, value in fields.get("derived", {}).items()}
        held = Contents(**{**fields, "files": tuple(fields["files"]), "digest": digest, "derived": derived})
    except (AttributeError, KeyError, TypeError):
        return DAMAGED
    paths = (*held.files, *held.derived)
    names = [part for name in paths for part in (name.split("/") if isinstance(name, str) else [name])]
    names += [name for name in (held.checkpoint, held.weights, held.reader) if name is not None]
    return held if all(storage.is_plain_name(name) for name in names) else DAMAGED
