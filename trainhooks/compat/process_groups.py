"""The timeout that a job gave to ``init_process_group``, for which torch has no public getter."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def job_timeout() -> timedelta:
    """torch's default for a backend that keeps none, as MPI does."""
    group: Any = dist.group.WORLD
    options = [getattr(group._get_backend(device), "options", None) for device in group._device_types]
    timeouts: list[timedelta] = [item._timeout for item in options if item is not None]
    return max(timeouts, default=dist.constants.default_pg_timeout)
