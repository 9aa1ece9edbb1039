"""Read files of ours that have no manifest beside them: an output folder's weights, and a copied pair."""

from __future__ import annotations

import logging
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trainhooks import storage
from trainhooks.errors import DamageError, FormatError, MismatchError, StorageError
from trainhooks.folder import outputs
from trainhooks.formats import detect, plain, torch_file, trainer_state
from trainhooks.formats.manifest import MODEL, TRAINER_STATE
from trainhooks.formats.trainer_state import StoredState
from trainhooks.layouts import codec as codecs
from trainhooks.layouts.codec import Codec
from trainhooks.layouts.layout import RANKS_FOLDER
from trainhooks.tensors.health import model_sample

log = logging.getLogger(__name__)

_TRAINER_STATE_SUFFIX = "_trainer_state.pth"
_MODEL_SUFFIXES = (".pth", ".safetensors")


def read_output(folder: str, codec: Codec | None, *, trusted: bool, mapped: bool) -> Any:
    """The weights in an output folder, checked against its record. None if it has no record of any."""
    if (weights := outputs.verify_output(folder)) is None:
        return None
    path = storage.join(folder, weights.name)
    with storage.open_file(path) as file:
        own = codec if weights.reader is not None and codecs.has_own_format(codec, MODEL) else None
        return plain.decode(codecs.read(file, path, MODEL, own, weights.reader, trusted=trusted, mapped=mapped))


@dataclass(frozen=True)
class CopiedPair:
    """Either path is None where there is no such file. The pair may yet turn out to be another tool's."""

    prefix: str
    model_path: str | None
    trainer_path: str | None
    codec: Codec | None

    @classmethod
    def at(cls, path: str, codec: Codec | None) -> CopiedPair:
        """``path`` is the pair's prefix, or either file."""
        models = (codec.model_suffix, *_MODEL_SUFFIXES) if codec else _MODEL_SUFFIXES
        trainers = (codec.trainer_state_suffix, _TRAINER_STATE_SUFFIX) if codec else (_TRAINER_STATE_SUFFIX,)
        prefix = path.removesuffix(next((ending for ending in (*trainers, *models) if path.endswith(ending)), ""))

        def find(suffixes: tuple[str, ...]) -> str | None:
            candidates = sorted((prefix + suffix for suffix in suffixes), key=lambda candidate: candidate != path)
            return next((candidate for candidate in candidates if storage.kind(candidate) == "file"), None)

        return cls(prefix, find(models), find(trainers), codec)

    def trainer_tree(self) -> Any:
        """What the trainer-state file holds, whoever wrote it. None if there is no such file."""
        return None if self.trainer_path is None else self._read(self.trainer_path, TRAINER_STATE)

    def trainer_state(self) -> StoredState | None:
        """None unless the file is ours."""
        tree = self.trainer_tree()
        return trainer_state.parse(tree, str(self.trainer_path)) if trainer_state.is_ours(tree) else None

    def weights(self, stored: StoredState | None) -> Mapping[str, Any]:
        """The model's file, which must come from the same save as ``stored``."""
        if self.model_path is None:
            raise DamageError(f"{self.trainer_path} has no model file beside it.")
        weights = self._read(self.model_path, MODEL)
        if stored is not None:
            self.check_same_save(weights, stored)
        decoded: Mapping[str, Any] = plain.decode(weights)
        return decoded

    def check_same_save(self, weights: Mapping[str, Any], stored: StoredState) -> None:
        if stored.model_sample != model_sample(weights):
            raise MismatchError(
                f"{self.model_path} and {self.trainer_path} come from different saves. Copy the pair again."
            )

    def with_ranks(self, stored: StoredState) -> StoredState:
        """``stored`` with the state of each rank whose own file was copied too."""
        ranks = list(stored.ranks)
        for rank in [rank for rank, own in enumerate(ranks) if own is None]:
            if storage.kind(path := f"{self.prefix}{RANKS_FOLDER}/{rank}.pth") == "file":
                with storage.open_file(path) as file:
                    ranks[rank] = trainer_state.parse_rank(detect.read_file(file, path), path)
        return replace(stored, ranks=tuple(ranks))

    def _read(self, path: str, role: str) -> Any:
        """With no manifest to say who wrote the file, the user's processor is tried first."""
        with storage.open_file(path) as file:
            if not codecs.has_own_format(self.codec, role):
                return detect.read_file(file, path)
            checked = zipfile.is_zipfile(file) and torch_file.check_crcs(file, path)
            file.seek(0)
            try:
                content = codecs.read(file, path, role, self.codec, None)
            except StorageError:
                raise
            except Exception as error:
                try:
                    return detect.read_file(file, path)
                except FormatError:
                    raise FormatError(f"{type(self.codec).__name__} cannot read {path}: {error!r}") from error
        if not checked:
            log.warning("%s cannot be checked for damage without its manifest. Copy the .json file too.", path)
        return content
