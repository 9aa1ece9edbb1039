"""Paths as plain strings, local or remote."""

from __future__ import annotations

import os
import re

from trainhooks.compat.file_systems import iopath_handlers
from trainhooks.errors import UsageError

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.\-]*(::[A-Za-z0-9+.\-]+)*://")
_MANGLED_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.\-]+:/(?!/)")


def registered_prefix(path: str) -> str | None:
    """The prefix under which a handler for ``path`` is registered with iopath, if one is."""
    return next((prefix for prefix in iopath_handlers() if path.startswith(prefix)), None)


def is_local(path: str) -> bool:
    return registered_prefix(path) is None and not _SCHEME.match(path)


def resolve(path: str | os.PathLike[str]) -> str:
    """One spelling for a path: absolute when local, and with no slash at the end."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise UsageError(f"Expected a path, got {path!r}.")
    text = os.fspath(path)
    if registered_prefix(text) is None:
        text = text.removeprefix("file://")
    if not is_local(text):
        root = _root(text)
        return root + text.removeprefix(root).rstrip("/")
    if _MANGLED_SCHEME.match(text):
        raise UsageError(f"{text!r} looks like a URL that lost a slash, as pathlib.Path makes it. Pass URLs as str.")
    return os.path.abspath(os.path.expanduser(text))


def join(folder: str, *names: str) -> str:
    if folder.endswith(":") and folder == _root(folder):
        return folder + "/".join(names)
    return "/".join((folder.removesuffix("/"), *names))


def parent(path: str) -> str:
    root = _root(path)
    head, slash, _ = path.removeprefix(root).rpartition("/")
    return root + (head or slash) or "."


def basename(path: str) -> str:
    return path.removeprefix(_root(path)).rpartition("/")[2]


def is_plain_name(name: object) -> bool:
    """Whether ``name`` names an entry of a folder, and cannot reach outside it."""
    return isinstance(name, str) and name not in ("", ".", "..") and name.isprintable() and not set(name) & {"/", "\\"}


def _root(path: str) -> str:
    """The start of a remote path, such as ``s3://`` or ``store:``, which would turn local if it were cut."""
    if scheme := _SCHEME.match(path):
        return max(scheme.group(), _registered_root(path), key=len)
    return _registered_root(path)


def _registered_root(path: str) -> str:
    prefix = registered_prefix(path) or ""
    return prefix if prefix.endswith(("/", ":")) else ""
