"""How much more host memory this process may use."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """The least of what the host has free and what each cgroup above this process has left."""
    return min((int(psutil.virtual_memory().available), *_cgroup_room()))


def _cgroup_room() -> Iterator[int]:
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            root, files, prefix = _CGROUPS, ("memory.max", "memory.current"), ""
        elif "memory" in controllers.split(","):
            root, files, prefix = _CGROUPS / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"
        else:
            continue
        own = Path(name.lstrip("/"))
        for folder in (root / part for part in (own, *own.parents)):
            limit, used = (_text(folder / file).strip() for file in files)
            if limit.isdigit() and used.isdigit():
                # The page cache counts as used, but gives way.
                stat = dict(entry.split() for entry in _text(folder / "memory.stat").splitlines())
                cache = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield max(int(limit) - int(used) + cache, 0)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
