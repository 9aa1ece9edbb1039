"""Host memory: how much more this process may use, and how to fill it quickly."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from trainhooks.tensors.identity import is_dense

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_HUGE_PAGE = 2 << 20


def quick_clone(tensor: torch.Tensor) -> torch.Tensor:
    """``tensor.clone()``, on huge pages where Linux has them: filling new memory is mostly page faults."""
    if not (is_dense(tensor) and tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")):
        return tensor.clone()
    copy = torch.empty_like(tensor)
    start = copy.data_ptr() - copy.data_ptr() % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(copy.nbytes), mmap.MADV_HUGEPAGE)
    return copy.copy_(tensor)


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
