"""Whole, durable files on local disks, iopath prefixes and fsspec URLs."""

from trainhooks.storage.digest import Digest
from trainhooks.storage.files import (
    check_writable,
    checksum,
    clear_temporaries,
    digest_at,
    kind,
    link,
    make_folder,
    names,
    open_file,
    read_bytes,
    remove,
    remove_folder,
    reopenable_path,
    spool_file,
    sync,
    write,
    write_bytes,
)
from trainhooks.storage.lock import locked
from trainhooks.storage.paths import basename, is_local, is_plain_name, join, parent, resolve

__all__ = [
    "Digest",
    "basename",
    "check_writable",
    "checksum",
    "clear_temporaries",
    "digest_at",
    "is_local",
    "is_plain_name",
    "join",
    "kind",
    "link",
    "locked",
    "make_folder",
    "names",
    "open_file",
    "parent",
    "read_bytes",
    "remove",
    "remove_folder",
    "reopenable_path",
    "resolve",
    "spool_file",
    "sync",
    "write",
    "write_bytes",
]
