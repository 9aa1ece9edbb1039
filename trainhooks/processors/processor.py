"""``CheckpointProcessor``: the strategies for saving, loading, removing and linking checkpoints."""

from __future__ import annotations

import contextlib
import functools
import glob
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from torch.nn import Module

from trainhooks import storage
from trainhooks.errors import MissingFileError, UsageError
from trainhooks.folder import commit
from trainhooks.folder.catalogue import SPARE_SUFFIX, Checkpoint, is_checkpoint_name
from trainhooks.folder.locate import locate_one
from trainhooks.folder.outputs import linkable_weights, weights_name
from trainhooks.formats import detect, torch_streaming, torch_writer
from trainhooks.formats.lazy import LazyWeights
from trainhooks.formats.manifest import MANIFEST_SUFFIX
from trainhooks.layouts.layout import Layout
from trainhooks.layouts.pair import PairLayout
from trainhooks.layouts.snapshot import Snapshot
from trainhooks.processors import output_files
from trainhooks.processors.restoring import Load
from trainhooks.ranks import Ranks, current_rank
from trainhooks.state.capture import capture
from trainhooks.state.frozen_base import FrozenBase
from trainhooks.state.live import LiveState
from trainhooks.state.restore import LoadReport
from trainhooks.state.stray_engines import refuse_stray_engines
from trainhooks.state.training import TrainingState, live_state
from trainhooks.tensors.names import unwrap
from trainhooks.weights.frozen import (
    FrozenChangedError,
    assert_skipped_parameters_are_frozen,
    frozen_names,
    with_check_parameter_frozen,
)
from trainhooks.weights.patterns import as_patterns

PathLike = str | os.PathLike[str]


class CheckpointProcessor:
    """Stores a model and its trainer state as two files under one manifest.

    Tensors that match a glob in ``skip_saving_parameters`` are left out for as long as they do not change.
    So is all that does not train, with ``skip_frozen``.
    A ``tokenizer`` is saved into the output folders. With ``output_from``, they get the weights of that component,
    such as an EMA, in place of the model's own. For another file format, override ``save_model_state`` and
    ``load_model_state`` and set ``model_suffix``.

    Under ``torch.distributed``, every rank calls ``save_checkpoints``, ``load_checkpoints`` and ``initialize_model``.
    A ``Run`` calls ``link``, ``remove_checkpoints`` and ``prepare_output`` on the leading rank alone.
    """

    model_suffix = ".pth"
    """What follows a checkpoint's name in that of the model's file."""
    trainer_state_suffix = "_trainer_state.pth"
    """The same for the trainer state's file. Keep ``_trainer_state.`` at its start."""
    # For subclasses that define an __init__ and do not call ours.
    skip_saving_parameters: tuple[str, ...] = ()
    """Globs for the frozen tensors that checkpoints leave out."""
    skip_frozen: bool = False
    """Whether checkpoints also leave out all that ``frozen_names`` lists."""
    tokenizer: Any = None
    """An object with ``save_pretrained``, whose files go into the output folders."""
    output_from: str | None = None
    """The name of the component whose weights the output folders get, under the model's names."""

    def __init__(
        self,
        skip_saving_parameters: str | Sequence[str] = (),
        *,
        tokenizer: Any = None,
        skip_frozen: bool = False,
        output_from: str | None = None,
    ) -> None:
        if output_from is not None and not (isinstance(output_from, str) and output_from):
            raise UsageError(f"output_from must be a component's name, such as 'ema', not {output_from!r:.80}.")
        if not isinstance(skip_frozen, bool):
            raise UsageError(f"skip_frozen must be True or False, not {skip_frozen!r}.")
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise UsageError(f"tokenizer must have save_pretrained(), which a {type(tokenizer).__name__} lacks.")
        self.skip_saving_parameters = as_patterns(skip_saving_parameters, argument="skip_saving_parameters")
        self.skip_frozen = skip_frozen
        self.tokenizer = tokenizer
        self.output_from = output_from

    def save_checkpoints(self, state: TrainingState | Snapshot, prefix: PathLike) -> Checkpoint:
        """Write the pair and its manifest at ``prefix``, atomically and durably.

        A ``Run`` calls this on its writer thread, with a snapshot in place of the live state.
        """
        path, layout = _checked_prefix(self, prefix), layout_of(self)
        if isinstance(state, Snapshot):
            return layout.commit(state, path).checkpoint
        live = live_for(self, state)
        with _ranks_of(live, self) as ranks:
            if live.base is None:
                note_base(self, live)
            return layout.commit(layout.arrange(capture(live, ranks, state.progress, state.metrics)), path).checkpoint

    def load_checkpoints(
        self, path: PathLike, state: TrainingState, *, load_all_state: bool = True, strict: bool = True
    ) -> LoadReport:
        """Verify a checkpoint, then load it into ``state``. A refused load changes nothing.

        ``path`` is a prefix, either file, a manifest, an output folder, a run folder (its newest good checkpoint)
        or another tool's file. ``load_all_state=False`` takes the weights alone; ``strict=False`` allows keys and
        components that only one side has.
        """
        live = live_for(self, state)
        with _ranks_of(live, self) as ranks:
            if live.base is None and live.run.ranks is None:
                note_base(self, live)
            return Load(self, state, ranks, load_all_state, strict).run(path)

    def remove_checkpoints(self, path: PathLike) -> None:
        """Remove the one checkpoint that ``path`` names: the files that its manifest lists, and no others."""
        if not self.should_save_on_rank(current_rank()):
            return
        try:
            record = locate_one(path, folders=False)
        except MissingFileError:
            if not isinstance(path, Checkpoint):
                raise
            # An earlier attempt got as far as the manifest, and settling removes the rest.
            commit.settle(path.path)
            return
        # A save by hand may have taken the name since.
        if not isinstance(path, Checkpoint) or path.created == record.checkpoint.created:
            commit.remove(record)

    def link(self, path: PathLike, directory: PathLike) -> None:
        """Put a checkpoint's weights in ``directory``: a hardlink where that works, else a copy."""
        if self.output_from is not None:
            raise UsageError("link() gives the model's own weights. Only a Run's output folders follow output_from.")
        if not self.should_save_on_rank(current_rank()):
            return
        record, folder = locate_one(path, folders=True), storage.resolve(directory)
        if (weights := linkable_weights(record)) is None:
            raise UsageError(f"{record.path} is partial or sharded. Use `trainhooks export` for a whole model.")
        storage.make_folder(folder)
        storage.link(record.path + weights.suffix, storage.join(folder, weights_name(weights.suffix)))
        storage.sync(folder)

    def prepare_output(self, state: TrainingState, directory: PathLike) -> None:
        """Write what accompanies the weights in an output folder: the config, and a transformers model's files.

        A ``Run`` calls this once, on an empty local folder, and publishes what it finds there in each output.
        """
        if self.should_save_on_rank(current_rank()):
            folder = storage.resolve(directory)
            storage.make_folder(folder)
            for name, data in output_files.contents(state, self.tokenizer, beside=folder).items():
                storage.make_folder(storage.parent(storage.join(folder, name)))
                storage.write_bytes(storage.join(folder, name), data)

    def output_kernels(self, model: Module) -> Mapping[str, Callable[..., Mapping[str, Any]]]:
        """The ``.safetensors`` files that outputs hold in place of the whole weights, each with its kernel.

        A ``Run`` calls this once, with the unwrapped model. After each save, on its writer thread, it calls each
        kernel with what the output's checkpoint stores, as ``state_dict=``, and writes what the kernel returns.
        ``link`` is then not called. ``load_weights`` on such an output reads the first file. The default is none.
        """
        return {}

    def frozen_names(self, model: Module) -> list[str]:
        """The names that ``skip_frozen`` leaves out: frozen parameters, and the buffers of wholly frozen layers."""
        return frozen_names(model)

    def should_save_on_rank(self, rank: int) -> bool:
        """Whether this rank is the leader, which commits the checkpoints. It must be true for exactly one."""
        return rank == 0

    def initialize_model(
        self, model: Module, initializer: Callable[..., Any], *, may_set_skipped: bool = False
    ) -> None:
        """Run ``initializer`` on the unwrapped model, checking that it leaves the skipped tensors alone."""
        inner = unwrap(model)
        try:
            with with_check_parameter_frozen(model, _skipped(self, model), disabled=may_set_skipped):
                result = initializer(model=inner) if _takes_model_by_name(initializer) else initializer(inner)
        except FrozenChangedError as error:
            raise FrozenChangedError(
                f"The initializer set tensors that checkpoints leave out, so a resume would lose them. {error} Either "
                "set initialize_after_preemption=True to run it before each resume, or stop skipping those tensors.",
                error.names,
            ) from None
        if isinstance(result, Mapping) and result:
            raise UsageError(
                "model_weight_initializer returned a state dict, which nothing would load. It must change the model "
                "that it is given, as trainhooks.weights.load_state_dict_into_model does."
            )
        if isinstance(result, Module) and result is not inner:
            raise UsageError(
                "model_weight_initializer returned another model. It must change the one that it is given."
            )

    def save_model_state(self, state_dict: Mapping[str, Any], file: BinaryIO) -> None:
        """Write the model's file to a stream that cannot seek. This may run on any thread."""
        if isinstance(state_dict, LazyWeights):
            torch_streaming.write(file, state_dict.with_blanks(), state_dict.__getitem__, state_dict.unread())
        else:
            torch_writer.write(file, state_dict)

    def load_model_state(self, file: BinaryIO) -> Mapping[str, Any]:
        """Read the model's file, which has been verified."""
        state_dict: Mapping[str, Any] = detect.read_file(file, "the model file", foreign=False)
        return state_dict

    def save_trainer_state(self, trainer_state: Mapping[str, Any], file: BinaryIO) -> None:
        """Write the trainer state, a tree of tensors and plain values, as ``save_model_state`` does the model."""
        torch_writer.write(file, trainer_state)

    def load_trainer_state(self, file: BinaryIO) -> Mapping[str, Any]:
        """Read the trainer-state file, which has been verified."""
        trainer_state: Mapping[str, Any] = detect.read_file(file, "the trainer-state file", foreign=False)
        return trainer_state


@functools.singledispatch
def layout_of(processor: CheckpointProcessor) -> Layout:
    """How this kind of processor arranges its files. A kind with another layout registers it here."""
    return PairLayout(processor)


@functools.singledispatch
def live_for(processor: CheckpointProcessor, state: TrainingState) -> LiveState:
    """The objects as this kind of processor sees them. A kind that serves an engine registers that here."""
    refuse_stray_engines(live := live_state(state))
    return live


def note_base(processor: CheckpointProcessor, live: LiveState) -> None:
    """Take the skipped tensors, as they are now, for the base that checkpoints rely on."""
    if patterns := _skipped(processor, live.model):
        assert_skipped_parameters_are_frozen(live.model, patterns)
        live.base = FrozenBase(live.model, patterns)


def _skipped(processor: CheckpointProcessor, model: Module) -> list[str]:
    """Patterns for all that the processor leaves out of this model."""
    frozen = processor.frozen_names(unwrap(model)) if processor.skip_frozen else []
    return [*processor.skip_saving_parameters, *map(glob.escape, frozen)]


@contextlib.contextmanager
def _ranks_of(live: LiveState, processor: CheckpointProcessor) -> Iterator[Ranks]:
    if live.run.ranks is not None:
        yield live.run.ranks
    else:
        with Ranks.connect(processor.should_save_on_rank) as ranks:
            yield ranks


def _checked_prefix(processor: CheckpointProcessor, prefix: PathLike) -> str:
    path = storage.resolve(prefix)
    endings = (processor.trainer_state_suffix, processor.model_suffix, MANIFEST_SUFFIX)
    path = path.removesuffix(next((ending for ending in endings if path.endswith(ending)), ""))
    if not is_checkpoint_name(storage.basename(path)) or path.endswith(SPARE_SUFFIX):
        raise UsageError(f"A checkpoint's name may not be empty, start with '.' or end in {SPARE_SUFFIX!r}: {path}")
    return path


def _takes_model_by_name(initializer: Callable[..., Any]) -> bool:
    try:
        parameter = inspect.signature(initializer).parameters.get("model")
    except (TypeError, ValueError):
        return False
    return parameter is not None and parameter.kind is not parameter.POSITIONAL_ONLY
