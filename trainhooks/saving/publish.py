"""Keep a run's output folders up to date with its checkpoints."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from functools import partial

from trainhooks import storage
from trainhooks.errors import DamageError
from trainhooks.folder import outputs
from trainhooks.folder.catalogue import SPARE_SUFFIX, Record
from trainhooks.folder.commit import DAMAGED_FOLDER, SET_ASIDE_FOLDER
from trainhooks.formats import plain
from trainhooks.formats.lazy import LazyWeights
from trainhooks.formats.manifest import MODEL, Retention
from trainhooks.layouts.codec import is_overridden, own_readers, write_lazily
from trainhooks.layouts.reader import Reader
from trainhooks.processors.output_files import files_in, scratch_folder, warn_of_other_settings
from trainhooks.processors.processor import CheckpointProcessor
from trainhooks.ranks import Ranks
from trainhooks.saving.component_weights import ComponentWeights
from trainhooks.saving.derived import checked_kernels, publish_derived
from trainhooks.saving.tidying import LinkDamageError, tried_again_later
from trainhooks.saving.whole_weights import write_whole
from trainhooks.state.training import TrainingState, live_state
from trainhooks.tensors.names import unwrap
from trainhooks.weights.kernels import Kernel

log = logging.getLogger(__name__)


class Publisher:
    """``complete`` is a collective. The other methods run on the leader alone."""

    def __init__(self, directory: str, processor: CheckpointProcessor, state: TrainingState, rules: Retention) -> None:
        self._directory, self._processor, self._state, self._rules = directory, processor, state, rules
        self._weights_name = outputs.weights_name(processor.model_suffix)
        self._from = processor.output_from
        self._component = None if self._from is None else ComponentWeights(live_state(state), self._from)
        self._extras: dict[str, bytes] = {}
        self._kernels: dict[str, Kernel] = {}
        # The outputs whose weights this launch has put there, and so need not check.
        self._placed: set[str] = set()
        # The outputs whose checkpoint was gone at the start, so that theirs may be the only copy of those weights.
        self._orphaned: set[str] = set()

    def prepare(self, records: Sequence[Record]) -> None:
        """Collect the files that go with the weights, and refuse a folder in which they would replace the user's."""
        with scratch_folder(self._directory) as scratch:
            self._processor.prepare_output(self._state, scratch)
            self._extras = files_in(scratch)
        self._kernels = checked_kernels(self._processor.output_kernels(unwrap(self._state.model)), self._extras)
        if records:
            warn_of_other_settings(storage.join(self._directory, "output"), self._extras)
        files = [*self._extras, *(self._kernels or [self._weights_name])]
        known = {record.name.removesuffix(SPARE_SUFFIX) for record in records}
        for name in outputs.output_names(self._rules):
            folder = storage.join(self._directory, name)
            outputs.clear_temporaries(folder)
            outputs.reclaim(
                folder, files, [item for item in records if name in outputs.output_names(item.manifest.retention)]
            )
            outputs.refuse_foreign_files(folder, files)
            if (source := outputs.output_source(folder)) and source.removesuffix(SPARE_SUFFIX) not in known:
                self._orphaned.add(folder)

    def link(self, records: Sequence[Record]) -> None:
        """Point each output at its checkpoint."""
        for name, record in outputs.output_sources(records, self._rules).items():
            with tried_again_later(f"Could not update {name}/"):
                (self._derive if self._kernels else self._link)(storage.join(self._directory, name), record)

    def complete(self, records: Sequence[Record], ranks: Ranks) -> None:
        """At the run's end, leave whole and undamaged weights in every output."""
        ranks.on_leader(lambda: self._replace_damaged(records))
        derives = ranks.broadcast(bool(self._kernels))
        for name, record in outputs.output_sources(records, self._rules).items():
            folder = storage.join(self._directory, name)
            if derives:
                ranks.on_leader(partial(self._derive, folder, record))
            elif self._component or outputs.linkable_weights(record) is None:
                self._write_whole(folder, record, ranks)
            else:
                ranks.on_leader(partial(self._warn_if_behind, folder, record))

    def _warn_if_behind(self, folder: str, record: Record) -> None:
        """No save follows that would try again."""
        weights = outputs.weights_name(record.files(MODEL)[0].suffix)
        with tried_again_later(f"Could not check {folder}"):
            if not outputs.has_weights(folder, record, weights):
                own_link = is_overridden(self._processor, "link")
                cause = f"The processor's link() must leave them there as {weights}." if own_link else "Run it again."
                log.warning("The run has ended, and %s lacks the weights of %s. %s", folder, record.name, cause)

    def _keep_orphan(self, folder: str) -> None:
        if folder in self._orphaned and outputs.holds_weights(folder):
            log.warning(
                "The weights in %s came from %s, which is gone. They were moved to %s, to make way for others.",
                folder,
                outputs.output_source(folder),
                outputs.set_weights_aside(folder, SET_ASIDE_FOLDER),
            )
        self._orphaned.discard(folder)

    def _derive(self, folder: str, record: Record) -> None:
        self._keep_orphan(folder)
        publish_derived(folder, record, self._extras, self._kernels, self._processor, self._component)

    def _link(self, folder: str, record: Record) -> None:
        """A checkpoint that is partial or sharded gives its output no weights until ``complete``."""
        self._keep_orphan(folder)
        weights = outputs.linkable_weights(record)
        if weights is None or self._component:
            self._publish(folder, record, None if weights is None else partial(self._write_component, folder, record))
            return
        place, name = partial(self._link_weights, folder, record, weights.digest), outputs.weights_name(weights.suffix)
        outputs.publish(folder, record, self._extras, name, place, record.manifest.readers.get(MODEL))

    def _publish(self, folder: str, record: Record, write: Callable[[str], storage.Digest] | None) -> None:
        """For weights that this launch's processor writes, and that are no link."""
        reader = own_readers(self._processor).get(MODEL)
        outputs.publish(folder, record, self._extras, self._weights_name, write, reader, self._from)

    def _write_component(self, folder: str, record: Record, path: str) -> storage.Digest:
        assert self._component is not None
        self._placed.add(folder)
        with contextlib.ExitStack() as stack:
            reader = Reader(record, stack, self._processor)
            weights = plain.encode(self._component.in_place_of(reader.weights(), reader), "model")
            return storage.write(path, partial(self._processor.save_model_state, weights))

    def _link_weights(self, folder: str, record: Record, digest: storage.Digest, path: str) -> storage.Digest | None:
        self._placed.add(folder)
        if not is_overridden(self._processor, "link"):
            self._processor.link(record.checkpoint, folder)
            return digest
        # The old weights may be a hardlink to a checkpoint, which an override that opens the file would overwrite.
        storage.remove(path)
        self._processor.link(record.checkpoint, folder)
        found = storage.digest_at(path) if storage.kind(path) == "file" else None
        source = record.path + record.files(MODEL)[0].suffix
        if found not in (None, digest) and storage.is_local(path) and os.path.samefile(path, source):
            raise LinkDamageError(
                f"The processor's link() has changed the checkpoint {record.path} itself. super().link() makes a "
                "hardlink: remove that file before writing one of the same name."
            )
        return found

    def _write_whole(self, folder: str, record: Record, ranks: Ranks) -> None:
        if ranks.on_leader(lambda: outputs.has_weights(folder, record, self._weights_name, self._from)):
            return
        ranks.on_leader(partial(self._keep_orphan, folder))

        def publish(weights: LazyWeights) -> None:
            produce = partial(write_lazily, self._processor, weights)
            self._publish(folder, record, partial(storage.write, produce=produce))

        write_whole(self._processor, record, live_state(self._state), ranks, self._component, publish)

    def _replace_damaged(self, records: Sequence[Record]) -> None:
        for name in outputs.output_names(self._rules):
            if (folder := storage.join(self._directory, name)) in self._placed:
                continue
            with tried_again_later(f"Could not check {name}/"):
                try:
                    outputs.verify_output(folder)
                except DamageError:
                    # The user may have changed the file on purpose, so it is kept.
                    place = outputs.set_weights_aside(folder, DAMAGED_FOLDER)
                    log.warning(
                        "The weights in %s had changed. They were moved to %s, and are made anew.", folder, place
                    )
                    self.link(records)
