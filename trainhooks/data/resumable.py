"""A DataLoader whose batches depend only on its seed, the epoch and the position."""

import logging
import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from trainhooks.compat import loader_starts, worker_info
from trainhooks.data import carried, devices, pipeline, random_state
from trainhooks.data.order import BuiltInOrder, Order, SampledOrder, derive_seed, shares
from trainhooks.errors import MismatchError, UsageError

logger = logging.getLogger(__name__)

T_co = TypeVar("T_co", covariant=True)

_TASKS_AHEAD = 32


class ResumableLoader(DataLoader[T_co]):
    """A `DataLoader` that seeks without loading, and gives the same batches for any number of workers.

    It takes `DataLoader`'s arguments, and two more.

    Args:
        seed: Decides the order and the augmentation. The default is the seed of `generator`, or else
            `torch.initial_seed()`, on rank 0.
        shard: Split each epoch among the ranks of `torch.distributed`. A `DistributedSampler` is never split again.
    """

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        *args: Any,
        seed: int | None = None,
        shard: bool = True,
        **kwargs: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset):
            raise UsageError(
                f"ResumableLoader cannot seek in {type(dataset).__name__}, an iterable data set. "
                "Use torchdata's StatefulDataLoader."
            )
        super().__init__(dataset, batch_size, shuffle, sampler, batch_sampler, *args, **kwargs)
        if not self.in_order:
            raise UsageError("ResumableLoader cannot keep a position with in_order=False. Leave that argument out.")
        if not isinstance(self.worker_init_fn, WorkerStart):
            self.worker_init_fn: Callable[[int], None] | None = WorkerStart(self.worker_init_fn)
        self.shard = shard
        self.seed_is_automatic = seed is None and self.generator is None
        self._seed_is_shared = seed is not None
        if seed is None:
            seed = torch.initial_seed() if self.generator is None else self.generator.initial_seed()
        self.seed = _whole_number("seed", seed)
        self._shuffle = bool(shuffle)
        self._custom_order = sampler if batch_sampler is None else batch_sampler
        self._presharded = pipeline.distributed_sampler(self)
        self._epoch = 0
        self._position = 0
        self._restored = False
        self._epoch_generators: dict[str, Any] | None = None
        self._latest_pass: object = None
        self._engine: DataLoader[Any] | None = None
        self._feed = _Feed()
        self._request = _EpochRequest()
        if self._custom_order is None:
            # Lightning, and habit, set the epoch on the sampler.
            self.sampler.set_epoch = self._request  # type: ignore[attr-defined]
        self._share_seed()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. A position just restored in that same epoch is kept."""
        self._request.epoch = None
        if not (self._restored and epoch == self._epoch):
            self._begin(_whole_number("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was yielded. It counts the items of all ranks."""
        generators = self._epoch_generators
        return {
            "seed": self.seed,
            "epoch": self._epoch,
            "position": self._position,
            "generators": carried.read(self._sampler_generators()) if generators is None else generators,
            **self._shape(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration carry on from `state`."""
        shape = self._shape()
        if missing := sorted({"seed", "epoch", "position", "generators", *shape} - set(state)):
            raise MismatchError(
                f"This is no state of a ResumableLoader: it lacks {missing}. Use the kind of loader that saved it."
            )
        position = self._translate(state, shape) if state["position"] else 0
        carried.write(self._sampler_generators(), state["generators"])
        self._begin(state["epoch"])
        self._request.epoch = None
        self.seed, self._position, self._restored = state["seed"], position, True
        self._epoch_generators = state["generators"] if position else None

    def __len__(self) -> int:
        items, step = len(self._item_source()), self._items_per_batch() * self._ranks()[1]
        return items // step if self.drop_last else -(-items // step)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._share_seed()
        if self._request.epoch is not None:
            self.set_epoch(self._request.epoch)
        if self._position and not self._restored:
            # The last iteration was abandoned: like DataLoader, do not serve its batches again.
            self._begin(self._epoch + 1)
        self._restored = False
        self._latest_pass = this_pass = object()
        ends: deque[int] = deque()
        self._feed.tasks = self._tasks(self._order(), self._epoch, self._position, ends)

        def counted(batch: Any) -> Any:
            end = ends.popleft()
            if self._latest_pass is this_pass:
                self._position = end
            return batch

        # A loop's variable would keep each batch's memory taken while the next is loaded.
        yield from map(counted, self._batches())
        if self._latest_pass is this_pass:
            self._begin(self._epoch + 1)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None, "_feed": _Feed(), "_latest_pass": None}

    def _begin(self, epoch: int) -> None:
        self._epoch, self._position, self._restored = epoch, 0, False
        self._epoch_generators = self._latest_pass = None

    def _order(self) -> Order:
        seed = derive_seed(self.seed, self._epoch, "order")
        if self._custom_order is None:
            return BuiltInOrder(len(self.sampler), seed if self._shuffle else None)  # type: ignore[arg-type]
        with random_state.preserved():
            random_state.seed_host(derive_seed(seed, "set_epoch"))
            for _, part in pipeline.parts(self._custom_order, pipeline.SAMPLER_LINKS):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(self._epoch)
        generators = self._sampler_generators()
        if self._position and self._epoch_generators is not None:
            carried.write(generators, self._epoch_generators)
        self._epoch_generators = carried.read(generators)
        return SampledOrder(self._custom_order, seed, self._ranks()[1])

    def _tasks(self, order: Order, epoch: int, position: int, ends: deque[int]) -> Iterator[tuple[int, Any]]:
        replica = self._presharded.rank if self._presharded is not None else 0
        for share in shares(order, position, self._items_per_batch(), self.drop_last, *self._ranks()):
            ends.append(share.end)
            index = share.items[0] if self.batch_size is None else share.items
            yield derive_seed(self.seed, epoch, share.offset, replica), index

    def _batches(self) -> Iterator[Any]:
        if not (self.num_workers or self.pin_memory):
            # An inner loader would have nothing to do, and each batch would pay for its profiler range.
            loader_starts.note_start()
            tasks = self._feed.tasks
            # A user's sampler may see how far it has been read.
            return map(self._seeded().__getitem__, _in_advance(tasks) if self._custom_order is None else tasks)
        engine = self._new_engine() if self._engine is None else self._engine
        engine.generator.manual_seed(derive_seed(self.seed, self._epoch, *self._ranks()) % 2**63)
        if self.persistent_workers:
            self._engine = engine
        return iter(engine)

    def _seeded(self) -> "_SeededBatches":
        return _SeededBatches(self.dataset, self.collate_fn, self.batch_sampler is not None)

    def _new_engine(self) -> DataLoader[Any]:
        return DataLoader(
            self._seeded(),
            batch_size=None,
            sampler=self._feed,
            collate_fn=_unchanged,
            generator=torch.Generator(),
            num_workers=self.num_workers,
            pin_memory=self.pin_memory,
            timeout=self.timeout,
            worker_init_fn=self.worker_init_fn,
            multiprocessing_context=self.multiprocessing_context,
            prefetch_factor=(self.prefetch_factor or 2) if self.num_workers else None,
            persistent_workers=self.persistent_workers,
        )

    def _item_source(self) -> Any:
        return self.sampler if self._custom_order is None else self._custom_order

    def _items_per_batch(self) -> int:
        return self.batch_size or 1

    def _sampler_generators(self) -> dict[str, carried.Source]:
        return carried.generators(pipeline.parts(self._custom_order, pipeline.SAMPLER_LINKS))

    def _ranks(self) -> tuple[int, int]:
        if self.shard and self._presharded is None and dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        return 0, 1

    def _share_seed(self) -> None:
        # Scripts often seed each rank differently, but the shards must be cut from one order.
        if not self._seed_is_shared and self._ranks()[1] > 1:
            box = [self.seed]
            dist.broadcast_object_list(box, src=0)
            self.seed, self._seed_is_shared = box[0], True

    def _shape(self) -> dict[str, Any]:
        whole_batches = self.batch_size is None and self.batch_sampler is not None
        return {
            "samples": length_of(self.dataset),
            # A batch sampler's length may differ from epoch to epoch, so only its batch size is compared.
            "items": None if whole_batches else length_of(self._item_source()),
            "item_size": getattr(self.batch_sampler, "batch_size", None) if whole_batches else 1,
            "replicas": self._presharded.num_replicas if self._presharded is not None else 1,
        }

    def _translate(self, state: Mapping[str, Any], shape: Mapping[str, Any]) -> int:
        compared = {"samples": "data set's length", "item_size": "batch sampler's batch size"}
        # A sampler with set_epoch may have another length in the saved epoch.
        if state["replicas"] == shape["replicas"] and not hasattr(self._custom_order, "set_epoch"):
            compared["items"] = "sampler's length"
        for key, what in compared.items():
            if state[key] != shape[key]:
                raise MismatchError(
                    f"ResumableLoader cannot carry on within epoch {state['epoch']}: the {what} was {state[key]} and "
                    f"is now {shape[key]}. Undo the change, or resume from a checkpoint at an epoch's end."
                )
        position, repeated = divmod(int(state["position"] * state["replicas"]), int(shape["replicas"]))
        if repeated:
            logger.warning(
                "The DistributedSampler has another number of ranks, so %d items of this epoch are seen twice. "
                "Without that sampler, ResumableLoader shards by itself and repeats none.",
                repeated,
            )
        return position


def length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


@dataclass(frozen=True)
class WorkerStart:
    """Shows a worker the user's own data set, then runs the user's `worker_init_fn`."""

    user_function: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        info = get_worker_info()
        if info is not None and isinstance(info.dataset, _SeededBatches):
            worker_info.show_dataset(info.dataset.dataset)
        if self.user_function is not None:
            self.user_function(worker_id)


class _EpochRequest:
    """Takes `set_epoch` calls for the loader without referring to it: a cycle would keep its workers alive."""

    epoch: int | None = None

    def __call__(self, epoch: int) -> None:
        self.epoch = epoch


class _Feed:
    """The inner loader's sampler. Persistent workers keep one sampler for life, so its content is swapped."""

    def __init__(self) -> None:
        self.tasks: Iterator[tuple[int, Any]] = iter(())

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self.tasks


@dataclass(frozen=True)
class _SeededBatches(Dataset[Any]):
    """Loads and collates a whole batch under the seed that comes with its indices."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool

    def __getitem__(self, task: tuple[int, Any]) -> Any:
        if get_worker_info() is not None:
            return self._load(*task)
        with random_state.preserved():
            return self._load(*task)

    def _load(self, seed: int, index: Any) -> Any:
        random_state.seed_host(seed)
        devices.seed(seed)
        if not self.batched:
            return self.collate(self.dataset[index])
        if load_many := getattr(self.dataset, "__getitems__", None):
            return self.collate(load_many(index))
        return self.collate([self.dataset[one] for one in index])


def _in_advance(tasks: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """Tasks are several times quicker to make in a row than each after a batch, which empties the caches."""
    while some := list(islice(tasks, _TASKS_AHEAD)):
        yield from some


def _unchanged(batch: Any) -> Any:
    return batch


def _whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UsageError(f"ResumableLoader's {name} must be an integer, not {value!r}.") from None
