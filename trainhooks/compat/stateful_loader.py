"""Work around the habits of torchdata's StatefulDataLoader that would spoil a resume."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from torch.utils.data import _DatasetKind


def drop_early_iterator(loader: Any) -> None:
    """Have the next pass make an iterator of its own.

    A `state_dict()` before the first pass makes an iterator, which the loader then serves, whatever has been restored
    in the meantime. Only a private flag shows this. Other loaders do not have it, and are left alone.
    """
    if getattr(loader, "_initial_iter_for_state_dict", False):
        loader.load_state_dict({})
    # The Loader of torchdata.nodes does the same, under other names.
    if getattr(loader, "_iter_for_state_dict", False) and loader._next_iter_state_dict is not None:
        loader._iter_for_state_dict = False


def forget_position(loader: Any) -> None:
    """Have the next pass begin at the start. An empty state drops the iterator, but not a state loaded earlier."""
    loader.load_state_dict({})
    loader.next_iter_state = None


def ended_in(position: Mapping[str, Any]) -> set[int]:
    """Return the ids of the workers that a StatefulDataLoader's state records as finished."""
    workers = position.get("_snapshot", {}).get("_worker_snapshots", {}).values()
    return {worker["worker_id"] for worker in workers if (worker.get("fetcher_state") or {}).get("fetcher_ended")}


@contextmanager
def kept_ended(loader: Any, ended: Collection[int]) -> Iterator[None]:
    """Have those of the workers that start within the block yield nothing in their first pass.

    torchdata asks every restored worker for another batch, even one that had finished its shard. A data set that
    rewinds itself when it ends, as it must for the next epoch, would then start over in the middle of this one.
    """
    if not ended:
        yield
        return
    user_function = loader.worker_init_fn
    loader.worker_init_fn = partial(_start_worker, ended, user_function)
    try:
        yield
    finally:
        loader.worker_init_fn = user_function


def _start_worker(ended: Collection[int], user_function: Callable[[int], None] | None, worker_id: int) -> None:
    if user_function is not None:
        user_function(worker_id)
    if worker_id not in ended:
        return
    kind: Any = _DatasetKind  # The worker's own copy.
    create = kind.create_fetcher

    def create_ended(*args: Any) -> Any:
        kind.create_fetcher = create
        fetcher = create(*args)
        fetcher.fetch = _end
        return fetcher

    kind.create_fetcher = create_ended


def _end(index: object) -> NoReturn:
    raise StopIteration
