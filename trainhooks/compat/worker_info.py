"""Change the data set that `get_worker_info()` shows in a loader's worker.

ResumableLoader hands its workers a wrapper, but a user's `worker_init_fn` expects the user's own data set. torch makes
the record read-only, and loads from a reference of its own, so the change affects only what the user sees.
"""

from torch.utils.data import get_worker_info


def show_dataset(dataset: object) -> None:
    object.__setattr__(get_worker_info(), "dataset", dataset)
