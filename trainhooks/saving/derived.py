"""Fill an output folder with what a processor's ``output_kernels`` make of a checkpoint's weights."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Mapping
from typing import Any, BinaryIO

from trainhooks import storage
from trainhooks.errors import UsageError
from trainhooks.folder import outputs
from trainhooks.folder.catalogue import Record
from trainhooks.formats import safetensors_file
from trainhooks.layouts.codec import Codec
from trainhooks.layouts.reader import Reader
from trainhooks.saving.component_weights import ComponentWeights
from trainhooks.weights.kernels import Kernel, apply_kernels


def checked_kernels(kernels: object, taken: Collection[str]) -> dict[str, Kernel]:
    """What ``output_kernels`` returned. ``taken`` names the files that ``prepare_output`` wrote."""
    if not isinstance(kernels, Mapping) or not all(callable(k) and not isinstance(k, type) for k in kernels.values()):
        raise UsageError(
            "output_kernels must map file names to kernels, as in "
            f"{{'head.safetensors': CkptIncludeKernel('head.*')}}, and it returned {kernels!r}."
        )
    for name in kernels:
        if not (str(name).endswith(".safetensors") and all(map(storage.is_plain_name, str(name).split("/")))):
            raise UsageError(f"output_kernels names {name!r}. Give a path within the folder that ends in .safetensors.")
        if name in taken:
            raise UsageError(f"output_kernels names {name!r}, which prepare_output writes too. Rename one of them.")
    return {str(name): kernel for name, kernel in kernels.items()}


def publish_derived(
    folder: str,
    record: Record,
    extras: Mapping[str, bytes],
    kernels: Mapping[str, Kernel],
    codec: Codec,
    component: ComponentWeights | None,
) -> None:
    """The checkpoint is verified and read only if the folder does not have its files yet."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def stored() -> Mapping[str, Any]:
            reader = Reader(record, stack, codec)
            return component.in_place_of(reader.weights(), reader) if component else reader.weights()

        def write(kernel: Kernel, file: BinaryIO) -> None:
            _write_untied(file, apply_kernels(kernel, stored()))

        producers = {name: functools.partial(write, kernel) for name, kernel in kernels.items()}
        outputs.publish_derived(folder, record, extras, producers, component.name if component else None)


def _write_untied(file: BinaryIO, weights: Mapping[str, Any]) -> None:
    """These files are for other libraries, which would not find a name that is stored as another's alias."""
    safetensors_file.check(weights)
    specs = {name: safetensors_file.TensorSpec(value.dtype, tuple(value.shape)) for name, value in weights.items()}
    safetensors_file.write_lazily(file, specs, weights.__getitem__)
