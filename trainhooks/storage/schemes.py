"""Choose and set up the back end for a URL that fsspec serves."""

import re
from typing import Any

import fsspec
import fsspec.config

from trainhooks.compat.file_systems import is_s3
from trainhooks.errors import UsageError
from trainhooks.storage.backend import Backend
from trainhooks.storage.fsspec_bridge import FsspecBackend
from trainhooks.storage.s3 import S3Backend
from trainhooks.storage.s3_client import SILENCE_SECONDS

_CHAINED = re.compile(r"::[\w+.\-]+://")
# A forked child empties fsspec's cache. Collecting a client there would close the connections of its parent.
_clients: dict[int, Any] = {}


def connect(url: str) -> Backend:
    scheme = url.partition("://")[0]
    if _CHAINED.search(url):
        raise UsageError(f"{url} chains file systems, and a cache or an archive cannot be kept whole. Use one scheme.")
    try:
        cls = fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        remedy = "Install trainhooks with its s3 extra." if scheme in ("s3", "s3a") else str(error)
        raise UsageError(f"{url} needs a package that is not installed. {remedy}") from error
    except ValueError as error:
        raise UsageError(
            f"{url}: {error}. Use a scheme that fsspec knows, or register a handler with iopath's g_pathmgr."
        ) from error
    # A cached listing would hide the files of other writers.
    options: dict[str, Any] = {"use_listings_cache": False}
    if is_s3(cls):
        # botocore's and s3fs's retries would multiply with ours, to hours.
        own = fsspec.config.apply_config(cls, {}).get("config_kwargs") or {}
        ours = {"read_timeout": SILENCE_SECONDS, "retries": {"total_max_attempts": 1}}
        # A request that had to queue for a connection would look stalled.
        options["config_kwargs"] = {**ours, "max_pool_connections": 64, **own}
    fs, _ = fsspec.core.url_to_fs(url, **options)
    if fs.async_impl and fs.cachable:
        _clients[id(fs)] = fs
    return S3Backend(fs, scheme) if is_s3(cls) else FsspecBackend(fs, scheme)
