"""Find out whether a loader's workers draw from their global random state, which no `state_dict` holds."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.sharedctypes import RawValue
from typing import Any

import xxhash

from trainhooks.data import random_state


class WorkerDraws:
    """Each worker gets a copy of this object. The copies share only the flag."""

    def __init__(self, loader: Any) -> None:
        self._flag = RawValue(ctypes.c_bool, False)
        self._user_start: Callable[[int], None] | None = loader.worker_init_fn
        self._user_collate: Callable[[Any], Any] = loader.collate_fn
        self._at_start = ""

    @property
    def seen(self) -> bool:
        return bool(self._flag.value)

    @contextmanager
    def watching(self, loader: Any) -> Iterator[None]:
        """Watch the workers that the loader starts within the block."""
        loader.worker_init_fn, loader.collate_fn = self.start, self.collate
        try:
            yield
        finally:
            loader.worker_init_fn, loader.collate_fn = self._user_start, self._user_collate

    def start(self, worker_id: int) -> None:
        if self._user_start is not None:
            self._user_start(worker_id)
        self._at_start = _summary()

    def collate(self, samples: Any) -> Any:
        batch = self._user_collate(samples)
        if not self.seen and _summary() != self._at_start:
            self._flag.value = True
        return batch


def _summary() -> str:
    state = random_state.capture_native()
    words = state["numpy"]["state"].pop("key", None)
    arrays = state["torch"].numpy().tobytes() + (b"" if words is None else words.tobytes())
    return xxhash.xxh3_64_hexdigest(arrays + f"{hash(state['python'][1])}{state['python'][2]}{state['numpy']}".encode())
