"""Crash a job after each storage operation, and check the invariant on all that the crash could leave."""

import collections
import contextlib
import functools
import itertools
import os
import shutil
import time
import zlib
from unittest import mock

import fsspec

from tests.durability import disk
from tests.durability.stamped import NOTES, PROCESSORS, Stamped, files_below, resume_and_check
from tests.training import flip_bit, seed_everything
from trainhooks import Progress, TrainingState
from trainhooks.folder.catalogue import read_record
from trainhooks.journal.writer import JournalWriter
from trainhooks.storage.fsspec_bridge import FsspecBackend

RUN = "runs/demo"
# A first save, its name saved again, and a save that prunes it.
SAVES = ("new", "again", "new")


class BrokenPromise(AssertionError):
    pass


class Campaign:
    """Equal folders are checked once, however many crashes lead to them.

    ``sampling`` maps a processor to n, to check one in n of its folders.
    """

    def __init__(self, scratch, sampling=()):
        self._sampling = dict(sampling)
        self.scratch, self.counts = scratch, collections.Counter()
        self._verdicts, self._folders = {}, (scratch / str(number) for number in itertools.count())
        self.saving, self.setting_aside = functools.cache(self._saving), functools.cache(self._setting_aside)

    def _saving(self, processor, background, saves=SAVES):
        def live(job):
            # As a launch script does, with no sync.
            os.makedirs(job.directory)
            job.live(*saves)

        return self._record(next(self._folders), processor, live, background=background)

    def _setting_aside(self, processor):
        root = next(self._folders)
        job = Stamped(root / RUN, processor).live("new")
        newer = PROCESSORS[processor]().save_checkpoints(_at_epoch_9(job), root / RUN / "epoch_9")
        flip_bit(root / RUN / ("epoch_9" + read_record(newer.path).manifest.files[-1].suffix))
        (root / RUN / NOTES).write_text("mine")
        return self._record(root, processor, Stamped.live, reported=1)

    def _record(self, root, processor, live, *, background=False, reported=0, known=()):
        root.mkdir(parents=True, exist_ok=True)
        seed_everything(0)
        job = Stamped(root / RUN, processor, background=background)
        recorder = disk.Recorder(root, lambda: max(reported, job.reported), known)
        # With the clock stopped for each launch, equal histories write equal bytes.
        with mock.patch.object(time, "time_ns", lambda: 2 if known else 1), _no_journal(), recorder.recording():
            live(job)
        shutil.rmtree(root)
        return recorder.events

    def crash(self, events, processor, *, start=0, without=None):
        """Kill the job, and cut the power, after each of the events."""
        kept = _must_stay(events[0])
        with_all_syncs = disk.after_power_cuts(events, start=start)
        for index, (event, pictures) in enumerate(disk.after_power_cuts(events, start=start, without=without), start):
            # A missing sync is blamed only for the folders that could not occur with it.
            pictures -= next(with_all_syncs)[1] if without else set()
            self.counts["crash points"] += without is None
            for picture in pictures if without else {disk.picture(disk.after_kill(event), event.data), *pictures}:
                if without is None and self._skips(picture, processor):
                    continue
                number = self._verdict(picture, processor, mutant=without is not None)
                lost = kept - {data for _, data in picture}
                if isinstance(number, Exception) or number < event.reported or lost:
                    raise BrokenPromise(
                        f"After operation {index}, with save {event.reported} reported and {len(lost)} damaged or "
                        f"foreign files lost, {sorted(path for path, _ in picture)} gives {number!r}"
                    )

    def crash_in_recovery(self, events, processor, *, every=1, without=None):
        """Kill the job after each event and start it again, with its writes still unsynced. Then crash that start."""
        seen = set()
        for index, (event, pictures) in enumerate(disk.after_power_cuts(events, without=without)):
            paths = disk.after_kill(event)
            if (key := (disk.picture(paths, event.data), frozenset(pictures))) in seen:
                continue
            seen.add(key)
            if len(seen) % every == 0:
                root = next(self._folders)
                disk.lay_out(root, [(path, event.data.get(node)) for path, node in paths])
                more = self._record(root, processor, Stamped.live, reported=event.reported, known=paths)
                self.counts["recoveries crashed"] += without is None
                self.crash(events[: index + 1] + more, processor, start=index + 1, without=without)

    def crash_on_object_store(self, processor, background):
        """A request is atomic and durable there, and there are no folders, links or renames."""
        bucket, states = f"memory://{self.scratch.name}", {}
        store, attempt = fsspec.filesystem("memory"), FsspecBackend.attempt

        def note():
            objects = dict(store.store)
            state = frozenset((key, file.getvalue()) for key, file in objects.items() if self.scratch.name in key)
            states[state] = max(states.get(state, 0), job.reported)

        def noting(backend, operation):
            result = attempt(backend, operation)
            note()
            return result

        def empty():
            with contextlib.suppress(FileNotFoundError):
                store.rm(bucket, recursive=True)

        job = Stamped(f"{bucket}/run", processor, background=background)
        with mock.patch.object(FsspecBackend, "attempt", noting), _no_journal():
            job.live(*SAVES)
        note()
        for state, reported in states.items():
            if self._skips(state, processor):
                continue
            empty()
            for key, data in state:
                store.pipe_file(key, data)
            assert resume_and_check(f"{bucket}/run", processor) >= reported
        empty()
        self.counts["object-store states"] += len(states)
        return len(states)

    def _skips(self, picture, processor):
        return zlib.crc32(repr(sorted(path for path, _ in picture)).encode()) % self._sampling.get(processor, 1)

    def _verdict(self, picture, processor, *, mutant):
        if (picture, processor) not in self._verdicts:
            self.counts["folders resumed"] += not mutant
            root = next(self._folders)
            disk.lay_out(root, picture)
            try:
                with mock.patch.object(os, "fsync"), _no_journal():
                    verdict = resume_and_check(root / RUN, processor, damaged="epoch_9")
                left = {(root / RUN / name).read_bytes() for name in files_below(str(root / RUN))}
                assert left >= {data for path, data in picture if _is_not_ours_to_delete(path) and data}
            except Exception as error:
                verdict = error
            self._verdicts[picture, processor] = verdict
            shutil.rmtree(root)
        return self._verdicts[picture, processor]


def _no_journal():
    """Its times would make every folder a new one. test_going_back.py crashes the journal."""
    return mock.patch.object(JournalWriter, "_store")


def _at_epoch_9(job):
    job.stamp(9)
    state = TrainingState(job.model)
    state.progress = Progress(epoch=9)
    return state


def _is_not_ours_to_delete(path):
    return path.endswith(NOTES) or ("/epoch_9" in path and not path.endswith("-tmp"))


def _must_stay(first):
    return {
        first.data[node] for path, node in disk.after_kill(first) if _is_not_ours_to_delete(path) and node in first.data
    }
