"""A run's metrics, row by row. No torch."""

from __future__ import annotations

import os
from typing import Any

from trainhooks import storage
from trainhooks.journal.history import history_of, rows_of_manifests
from trainhooks.tools.run_folder import read_used_run


def history(directory: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """One dict for each call of `step_end` or `epoch_end` that gave metrics, as an unbroken run would have made them.

    Each has `step` and `epoch`, which count what was completed, and the metrics as floats. A folder without a journal
    gives the metrics of its checkpoints.

    Raises:
        UsageError: The folder holds no run.
    """
    records, launches = read_used_run(storage.resolve(directory))
    return history_of(launches[-1], launches) if launches else rows_of_manifests(records)
