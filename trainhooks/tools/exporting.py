"""Weights from any checkpoint, cut, merged, averaged and cast, into another format."""

from __future__ import annotations

import logging
import os
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from trainhooks import storage
from trainhooks.errors import MissingFileError, UsageError
from trainhooks.folder import rollback
from trainhooks.folder.catalogue import scan
from trainhooks.folder.locate import locate
from trainhooks.folder.outputs import derived_names, output_component, outputs_in
from trainhooks.folder.retention import last, ranked
from trainhooks.formats import huggingface
from trainhooks.formats.adapted_model import ADAPTER_CONFIG
from trainhooks.hooks.arguments import flag, several, whole
from trainhooks.layouts.codec import Codec
from trainhooks.tools import destination as destinations
from trainhooks.tools.adapters import AdapterMerge
from trainhooks.tools.averaging import averaged
from trainhooks.tools.companions import CONFIG, companions, fitted
from trainhooks.tools.entries import Entry, Skipped
from trainhooks.tools.merging import Base
from trainhooks.tools.reporting import OnProgress
from trainhooks.tools.run_folder import check_choice, choose_ranking
from trainhooks.tools.source import Key, Source, open_source, selected
from trainhooks.weights.kernels import CkptRenameKernel, renamed
from trainhooks.weights.mismatches import summarise
from trainhooks.weights.patterns import Patterns, subset
from trainhooks.weights.transforms import as_floating_dtype
from trainhooks.wording import argument, either, plural

log = logging.getLogger(__name__)

_SHARD_BYTES = 5 * 10**9
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", re.IGNORECASE)

Renames = Mapping[str, str] | Iterable[tuple[str, str] | CkptRenameKernel] | None


@dataclass(frozen=True)
class Exported:
    """What `export` wrote.

    Attributes:
        path: The file or folder.
        format: `"safetensors"`, `"torch"`, `"huggingface"` or `"mindspore"`.
        tensors: How many names it holds.
        size: The bytes in its tensors. A tied tensor counts once.
        sources: The checkpoints that were read, oldest first.
        base: Where the skipped tensors came from, or None.
        files: The path of each file written.
    """

    path: str
    format: str
    tensors: int
    size: int
    sources: tuple[str, ...]
    base: str | None
    files: tuple[str, ...]


def export(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    pick: Literal["last", "best"] | None = None,
    metric: str | None = None,
    rule: Literal["min", "max"] | None = None,
    average: int = 1,
    include: Patterns = None,
    exclude: Patterns = None,
    key: Key = None,
    base: str | os.PathLike[str] | None = None,
    merge: bool = False,
    adapter: str | None = None,
    partial: bool = False,
    cast: torch.dtype | str | None = None,
    rename: Renames = None,
    rename_regex: Renames = None,
    format: Literal["safetensors", "torch", "huggingface", "mindspore"] | None = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    trusted: bool = False,
    processor: Codec | None = None,
    progress: OnProgress = None,
) -> Exported:
    """Write a checkpoint's weights as safetensors, a torch file, a Hugging Face folder or a MindSpore file.

    The steps run in this order: pick, include and exclude, merge the base, average, cast, rename. With `merge`,
    the base and the adapters are merged right after the pick, and patterns match the merged model's names.

    Args:
        source: Anything that `load_weights` reads. A run folder means its newest good checkpoint.
        destination: A file, whose ending gives the format, or a folder.
        pick: Take the last or the best checkpoint of a run folder.
        metric: The metric that says which is best. The default is the one behind `output_best`.
        rule: Whether less or more of that metric is better. The default is the run's own rule.
        average: Write the mean of this many checkpoints, the last or the best.
        include: A glob pattern, or several. Only the names that match are taken.
        exclude: A glob pattern, or several. The names that match are left out.
        key: Where the weights are in a file that has several sets: a key, or a list of keys for a nested one.
        base: The weights that the run started from, which hold the frozen tensors that its checkpoints left out.
        merge: Fold the adapters of a PEFT model into its weights, which gives a plain transformers model.
        adapter: The adapter to merge. The default is the one that was active when the run was last launched.
        partial: Write a checkpoint that has skipped tensors without them.
        cast: The dtype for floating tensors, or its name, such as `"bfloat16"` or `"bf16"`.
        rename: Prefixes to replace, in order, as `{old: new}` or a list of `(old, new)` or of `CkptRenameKernel`.
        rename_regex: Substitutions as `re.sub` makes them, given in the same way. They run after `rename`.
        format: The format, for a destination whose name does not say.
        max_shard_size: The size of a folder's shards, in bytes or as in `"2GB"`. The default is 5 GB.
        force: Replace what is at the destination. A run's own files are never replaced.
        trusted: Unpickle in full, which runs the code that the file names.
        processor: Your own processor, for files that it wrote in a format of its own.
        progress: Called as `progress(label, done, total)` while the work goes on.

    Raises:
        DamageError: A checkpoint is cut off or fails its checksum.
        MismatchError: `base` is not the one that the run used, or the checkpoints to average do not fit each other.
        UsageError: An argument is wrong, or the destination is taken.
    """
    check_choice(pick, "pick", ("last", "best"))
    check_choice(rule, "rule", ("min", "max"))
    check_choice(format, "format", destinations.FORMATS)
    if flag(partial, argument("partial")) and base is not None:
        raise UsageError(f"{argument('base')} adds the tensors that {argument('partial', True)} leaves out. Pass one.")
    if flag(merge, argument("merge")) and partial:
        raise UsageError(f"{argument('merge', True)} needs the whole model. Drop {argument('partial', True)}.")
    if adapter is not None and not merge:
        raise UsageError(f"{argument('adapter')} names the adapter to merge. Add {argument('merge', True)}.")
    dtype = None if cast is None else as_floating_dtype(cast, argument=argument("cast"))
    kernels = [*_kernels(rename, "rename"), *_kernels(rename_regex, "rename_regex")]
    shard_bytes = _SHARD_BYTES if max_shard_size is None else _byte_count(max_shard_size)
    target = destinations.choose(destination, format, force=flag(force, argument("force")))
    is_folder = target.format == "huggingface"
    if max_shard_size is not None and not is_folder:
        raise UsageError(f"{argument('max_shard_size')} is for a Hugging Face folder, and {target.path} is one file.")
    if merge and is_folder and ADAPTER_CONFIG in storage.names(target.path):
        raise UsageError(
            f"{target.path} holds {ADAPTER_CONFIG}, so from_pretrained would put an adapter on top of the merged "
            "model. Choose another folder."
        )

    paths = _paths(storage.resolve(source), pick, whole(average, argument("average")), metric, rule)
    sources = [open_source(path, trusted=trusted, processor=processor, key=key, progress=progress) for path in paths]
    merging = AdapterMerge(companions(sources[-1:]), sources[-1].path, adapter) if merge else None
    # With merge, a base that is not needed does no harm, and so one command serves the runs of every processor.
    is_needless = merge and not any(map(_skipped, sources))
    frozen = None if base is None or is_needless else _open_base(base, sources, trusted, progress)
    if merging is None:
        models = _whole_models(sources, Base(frozen, progress) if frozen else None, include, exclude, partial)
    else:
        held = Base(merging.as_trained_on(frozen), progress) if frozen else None
        models = _merged_models(merging, sources, held, include, exclude)
    entries: OrderedDict[str, Any] = averaged(models, dtype)
    for kernel in kernels:
        entries = renamed(kernel, entries, argument=argument("rename_regex" if kernel.regex else "rename"))
    beside = companions([sources[-1], *filter(None, [frozen])]) if is_folder else {}
    extras = fitted(beside, entries, dtype, merging.config if merging else None)
    files = tuple(destinations.write(target, entries, extras, shard_bytes, progress))
    if is_folder and {CONFIG, ADAPTER_CONFIG}.isdisjoint(storage.names(target.path)):
        log.warning("No %s came with these weights, and from_pretrained needs one.", CONFIG)
    size, origins = sum(map(destinations.byte_size, set(entries.values()))), tuple(item.path for item in sources)
    return Exported(target.path, target.format, len(entries), size, origins, frozen.path if frozen else None, files)


def _kernels(rules: Renames, name: str) -> Iterator[CkptRenameKernel]:
    for rule in several(rules.items() if isinstance(rules, Mapping) else rules):
        match rule:
            case CkptRenameKernel():
                yield rule
            case (str(old), str(new)):
                try:
                    yield CkptRenameKernel(old, new, regex=name == "rename_regex")
                except UsageError as error:
                    raise UsageError(f"{argument(name)} {old!r} is no valid substitution: {error.__cause__}") from error
            case _:
                raise UsageError(f"{argument(name)} takes {{old: new}} or a list of (old, new), not {rule!r}.")


def _byte_count(size: int | str) -> int:
    found = _SIZE.fullmatch(str(size))
    power = " KMGT".index((found[2] or " ").upper()) if found else 0
    count = int(float(found[1]) * (1024 if found[3] else 1000) ** power) if found else 0
    if count < 1:
        raise UsageError(f"{argument('max_shard_size')} takes a size such as 500MB or 2GiB, not {size!r}.")
    return count


def _paths(path: str, pick: str | None, count: int, metric: str | None, rule: str | None) -> list[str]:
    """The checkpoints to read, oldest first."""
    best = pick == "best"
    if (metric or rule) and not best:
        raise UsageError(
            f"{argument('metric')} and {argument('rule')} say which checkpoint is best. Add {argument('pick', 'best')}."
        )
    if storage.kind(path) == "folder" and (decision := rollback.pending(path)):
        log.warning("The run is to go back to %s, but its later checkpoints count here until it has.", decision.to)
    if pick is None and count == 1:
        return [path]
    # For one newest checkpoint, the reader itself passes over those that are damaged.
    is_newest = not best and count == 1
    if is_newest and storage.kind(path) == "folder" and scan(path).records:
        return [path]
    if not (records := locate(path)[::-1] if storage.kind(path) == "folder" else []):
        raise UsageError(f"{argument('pick')} and {argument('average')} choose from a run folder, and {path} is none.")
    checkpoints = [record.checkpoint for record in records if best or not record.is_inherited]
    ranking = choose_ranking(records, metric, rule, count) if best else None
    chosen = {item.path for item in (ranked(checkpoints, ranking) if ranking else last(checkpoints, count))}
    if len(chosen) < count:
        scored = f" with a score for {ranking.metric_key}" if ranking else ""
        raise UsageError(
            f"{path} holds {plural(len(chosen), 'checkpoint')}{scored}, and this needs {count} of different steps. "
            f"{either(python='list_checkpoints()', shell='`trainhooks ls`')} shows what there is."
        )
    return [item.path for item in checkpoints if item.path in chosen]


def _skipped(source: Source) -> list[str]:
    return [name for name, entry in source.entries.items() if isinstance(entry, Skipped)]


def _open_base(path: str | os.PathLike[str], sources: Sequence[Source], trusted: bool, progress: OnProgress) -> Source:
    if not any(map(_skipped, sources)):
        raise UsageError(
            f"{sources[-1].path} records no skipped tensors, so there is nothing to merge. Drop {argument('base')}."
        )
    try:
        return open_source(path, trusted=trusted, progress=progress)
    except MissingFileError as error:
        if storage.kind(storage.resolve(path)) or not _HUB_NAME.fullmatch(os.fspath(path)):
            raise
        raise UsageError(
            f"{argument('base')} needs a local folder or file, and there is none at {storage.resolve(path)}. "
            f"If {path} is the name of a model on the Hugging Face Hub, download it first and give its folder."
        ) from error


def _whole_output(source: Source) -> str:
    """A sentence that names the output holding this checkpoint's complete weights, if a finished run left one."""
    if source.record is not None:
        run = storage.parent(source.path)
        for name, origin in outputs_in(run).items():
            folder = storage.join(run, name)
            is_other = derived_names(folder) or output_component(folder)
            if origin == source.record.name and not is_other and huggingface.weights_file(folder):
                return f" Or export {folder}, which holds these weights whole."
    return ""


def _merged_models(
    merging: AdapterMerge, sources: Sequence[Source], base: Base | None, include: Patterns, exclude: Patterns
) -> dict[str, Mapping[str, Entry]]:
    """The selected entries of each source, once its adapters are folded in."""
    parts = [merging.own_part(source) for source in sources]
    if base is None and any(map(_skipped, parts)):
        raise UsageError(
            f"{sources[-1].path} leaves out the frozen base. Pass {argument('base')} with the pretrained model."
        )
    models = {
        path: merging.merged(whole, path) for path, whole in _whole_models(parts, base, None, None, False).items()
    }
    return {path: subset(model, selected(list(model), include, exclude)) for path, model in models.items()}


def _whole_models(
    sources: Sequence[Source], base: Base | None, include: Patterns, exclude: Patterns, partial: bool
) -> dict[str, Mapping[str, Entry]]:
    """The selected entries of each source, with none left skipped."""
    models: dict[str, Mapping[str, Entry]] = {}
    for source in sources:
        if source.record and not source.record.manifest.finite:
            log.warning("The weights of %s hold NaN or Inf.", source.path)
        entries = subset(source.entries, selected(list(source.entries), include, exclude))
        skipped = [name for name, entry in entries.items() if isinstance(entry, Skipped)]
        if base:
            entries = base.merged(entries, source.path)
        elif skipped and (not partial or len(skipped) == len(entries)):
            raise UsageError(
                f"{source.path} leaves out frozen tensors: {summarise(skipped)}. Pass {argument('base')} with the "
                f"weights that the run started from, or {argument('partial', True)} to export the rest."
                + (_whole_output(source) if len(sources) == 1 else "")
            )
        else:
            for name in skipped:
                del entries[name]
        models[source.path] = entries
    return models
