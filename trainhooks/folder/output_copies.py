"""Make one output folder the same as another."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import BinaryIO

from trainhooks import storage
from trainhooks.errors import MissingFileError
from trainhooks.folder.output_record import Contents, present_in, read_contents
from trainhooks.folder.outputs import fill


@dataclass(frozen=True)
class Original:
    """A local output as it was at one moment. Its files are open, so later saves do not change them."""

    held: Contents
    files: Mapping[str, BinaryIO]


def open_original(folder: str, stack: contextlib.ExitStack) -> Original | None:
    """None if it is of no checkpoint yet, or the user has taken its weights away."""
    held, files = read_contents(folder), {}
    for name in held.files:
        with contextlib.suppress(MissingFileError):
            files[name] = stack.enter_context(storage.open_file(storage.join(folder, name)))
    return Original(held, files) if held.checkpoint is not None and files.keys() >= held.digests.keys() else None


def copy_output(
    original: Original, folder: str, place_weights: Callable[[BinaryIO, str, storage.Digest], None]
) -> None:
    held, old = original.held, read_contents(folder)
    weights = [*held.derived] or [held.weights or ""]
    small = {name: file.read() for name, file in original.files.items() if name not in weights}
    is_same = (old.checkpoint, old.created_ns, old.component) == (held.checkpoint, held.created_ns, held.component)
    has_weights = is_same and bool(old.digests) and present_in(folder, old.digests) == old.digests.keys()
    # A new machine has no whole weights of a partial checkpoint until its run ends, and must not remove the mirror's.
    if has_weights and (old.digests == held.digests or not held.digests):
        fill(folder, small, replace(old, files=tuple(old.digests)), None)
        return

    def place() -> Contents:
        for name in weights:
            path = storage.join(folder, name)
            if name in held.digests:
                storage.make_folder(storage.parent(path))
                place_weights(original.files[name], path, held.digests[name])
                storage.sync(storage.parent(path))
            else:
                storage.remove(path)
        return held

    fill(folder, small, replace(held, files=tuple(weights)), place)
