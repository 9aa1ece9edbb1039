"""The private parts of iopath, fsspec and s3fs that the storage back ends need. None of the three is imported here."""

import sys
from collections.abc import Mapping
from typing import Any, cast


def iopath_handlers() -> Mapping[str, Any]:
    """The registered handlers by prefix, in the order in which iopath tries them. It has no call that lists them."""
    # Nobody can have registered a handler without importing iopath, which is slow to import.
    manager = getattr(sys.modules.get("iopath.common.file_io"), "g_pathmgr", None)
    return {} if manager is None else cast(Mapping[str, Any], manager._path_handlers)


def without_scheme(fs: Any, url: str) -> str:
    """The path as this fsspec file system spells it in its listings."""
    return cast(str, fs._strip_protocol(url))


def is_s3(file_system_class: type) -> bool:
    return hasattr(file_system_class, "_call_s3")


async def call_s3(fs: Any, method: str, **arguments: Any) -> Any:
    """Send one request through s3fs's client. Its public `call_s3` returns before a download's body is read."""
    return await fs._call_s3(method, **arguments)
