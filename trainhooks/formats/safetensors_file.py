"""Read and stream safetensors files, keeping tied tensors, key order and the state dict's `_metadata`."""

import functools
import json
import math
import shutil
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, __version__, deserialize, safe_open

from trainhooks import storage
from trainhooks.compat.torch_modules import metadata_of, set_metadata
from trainhooks.compat.versions import FLOAT4, newer_torch_needed
from trainhooks.errors import DamageError, FormatError, UsageError
from trainhooks.formats import tensor_bytes
from trainhooks.formats.window import is_on_disk, unreadable, window

_RECORD = "trainhooks"
_CAN_READ_UNMAPPED = tuple(map(int, __version__.split(".")[:2])) >= (0, 8)
_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
# Older releases of torch lack these.
_NEWER = {"float4_e2m1fn_x2": "F4", "float8_e8m0fnu": "F8_E8M0"}
_DTYPES |= {getattr(torch, name): code for name, code in _NEWER.items() if hasattr(torch, name)}
DTYPES_BY_CODE = {code: dtype for dtype, code in _DTYPES.items()}


@dataclass(frozen=True)
class TensorSpec:
    """What the header must know of a tensor before its values exist."""

    dtype: torch.dtype
    shape: tuple[int, ...]


def check(state_dict: Mapping[str, Any]) -> None:
    """Raise `UsageError`, naming the key, for anything that safetensors cannot hold."""
    for key, value in state_dict.items():
        problem = tensor_bytes.obstacle(value, _DTYPES)
        if problem is not None:
            raise _refusal(key, problem)
        _check_spec(key, TensorSpec(value.dtype, tuple(value.shape)))
    try:
        json.dumps(metadata_of(state_dict))
    except (TypeError, ValueError) as error:
        raise _refusal("_metadata", f"is not plain data ({error})") from error


def _check_spec(key: object, spec: TensorSpec) -> None:
    if not isinstance(key, str) or key == "__metadata__":
        raise _refusal(key, "is not a name that the format allows")
    if spec.dtype not in _DTYPES or (spec.dtype == FLOAT4 and not spec.shape):
        raise _refusal(key, f"has dtype {spec.dtype}")
    if not _is_readable(_DTYPES[spec.dtype]):
        raise UsageError(
            f"safetensors {__version__} could not read back {key!r}, which has dtype {spec.dtype}. "
            "Upgrade it, or use the .pth format."
        )


@functools.cache
def _is_readable(dtype: str) -> bool:
    """Whether the installed safetensors knows the dtype: releases keep adding some."""
    header = json.dumps({"probe": {"dtype": dtype, "shape": [0], "data_offsets": [0, 0]}}).encode()
    try:
        deserialize(len(header).to_bytes(8, "little") + header)
    except SafetensorError:
        return False
    return True


def _refusal(key: object, problem: str) -> UsageError:
    return UsageError(f"safetensors cannot hold {key!r}, which {problem}. Leave it out, or use the .pth format.")


def find_ties(state_dict: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Map each key to the earlier key whose tensor is the very same view of the same memory."""
    first: dict[object, tuple[str, torch.Tensor]] = {}
    ties = {}
    for key, tensor in state_dict.items():
        place = (tensor.device, tensor.data_ptr()) if tensor.numel() else id(tensor)
        view = (place, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())
        # Holding the tensor keeps a lazy mapping from reusing its address.
        owner, _ = first.setdefault(view, (key, tensor))
        if owner != key:
            ties[key] = owner
    return ties


def write(file: BinaryIO, state_dict: Mapping[str, Any], fetch: Callable[[str], Any] | None = None) -> None:
    """Stream a state dict into `file`, which need not seek. Equal state dicts give equal bytes.

    With `fetch`, the state dict gives only shapes, dtypes and ties, and `fetch(key)` makes each tensor in turn.
    """
    check(state_dict)
    write_lazily(
        file,
        {key: TensorSpec(tensor.dtype, tuple(tensor.shape)) for key, tensor in state_dict.items()},
        fetch or state_dict.__getitem__,
        ties=find_ties(state_dict),
        module_metadata=metadata_of(state_dict),
    )


def write_lazily(
    file: BinaryIO,
    specs: Mapping[str, TensorSpec],
    fetch: Callable[[str], torch.Tensor],
    *,
    ties: Mapping[str, str] | None = None,
    module_metadata: Mapping[str, Any] | None = None,
) -> None:
    """Stream tensors that `fetch(key)` makes one at a time. Keys in `ties` are recorded as aliases, not fetched."""
    ties = ties or {}
    for key, spec in specs.items():
        _check_spec(key, spec)
    record = {"keys": list(specs), "ties": dict(ties), "metadata": module_metadata}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", _RECORD: json.dumps(record, separators=(",", ":"))}}
    # The format allows no gaps, so the widest types go first to keep every tensor aligned.
    stored = sorted((key for key in specs if key not in ties), key=lambda key: -specs[key].dtype.itemsize)
    offset = 0
    for key in stored:
        spec = specs[key]
        shape = list(spec.shape)
        if spec.dtype == FLOAT4:
            shape[-1] *= 2  # safetensors counts the values, torch the pairs.
        end = offset + math.prod(spec.shape) * spec.dtype.itemsize
        header[key] = {"dtype": _DTYPES[spec.dtype], "shape": shape, "data_offsets": [offset, end]}
        offset = end
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    for key in stored:
        _write_tensor(file, key, fetch(key), specs[key])


def _write_tensor(file: BinaryIO, key: str, tensor: torch.Tensor, spec: TensorSpec) -> None:
    check({key: tensor})
    if (tensor.dtype, tuple(tensor.shape)) != (spec.dtype, tuple(spec.shape)):
        raise UsageError(f"{key!r} was announced as {spec}, but is {tensor.dtype} of shape {tuple(tensor.shape)}.")
    for piece in tensor_bytes.pieces(tensor):
        file.write(piece)


def read(file: BinaryIO, name: str, *, mapped: bool = True) -> OrderedDict[str, torch.Tensor]:
    """Return the file's tensors: copy-on-write views of it if `mapped`, else private copies."""
    try:
        if is_on_disk(file):
            return _read_path(storage.reopenable_path(file), name, mapped)
        with tempfile.NamedTemporaryFile() as copy, window(file, name) as view:
            shutil.copyfileobj(view, copy)
            copy.flush()
            return _read_path(copy.name, name, mapped=False)
    except OSError as error:
        raise unreadable(name, error) from error


def _read_path(path: str, name: str, mapped: bool) -> OrderedDict[str, torch.Tensor]:
    if not (mapped or _CAN_READ_UNMAPPED):
        return _copied(_read_path(path, name, mapped=True))
    options: dict[str, Any] = {} if mapped else {"backend": "pread"}
    try:
        with safe_open(path, framework="pt", **options) as opened:
            notes = opened.metadata() or {}
            for dtype, code in _NEWER.items():
                if not hasattr(torch, dtype) and _has_dtype(opened, code):
                    raise FormatError(f"A tensor in {name} {newer_torch_needed(dtype)}")
            # The pread backend of safetensors 0.8 gets the shape of 4-bit floats wrong.
            if not mapped and _has_dtype(opened, "F4"):
                return _copied(_read_path(path, name, mapped=True))
            tensors = OrderedDict((key, opened.get_tensor(key)) for key in opened.offset_keys())
    except (SafetensorError, RuntimeError, ValueError) as error:
        if "os error" in str(error) or "unable to" in str(error):
            raise OSError(str(error)) from error
        if "unknown variant" in str(error):
            raise FormatError(f"{name} has a dtype that this safetensors lacks ({error}). Upgrade it.") from error
        raise DamageError(f"{name} is cut off or damaged ({error}). Download or copy it again.") from error
    if _RECORD in notes:
        return _restore(tensors, notes[_RECORD], name)
    # safetensors' own save_model notes each name that it dropped as {dropped: kept}.
    ties = {key: kept for key, kept in sorted(notes.items()) if kept in tensors and key not in tensors}
    tensors.update({key: tensors[kept] for key, kept in ties.items()})
    return tensors


def _has_dtype(opened: Any, code: str) -> bool:
    return any(opened.get_slice(key).get_dtype() == code for key in opened.offset_keys())


def _copied(state: OrderedDict[str, torch.Tensor]) -> OrderedDict[str, torch.Tensor]:
    ties = find_ties(state)
    state.update({key: _clone(tensor) for key, tensor in state.items() if key not in ties})
    state.update({key: state[owner] for key, owner in ties.items()})
    return state


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    # torch 2.9 cannot copy 4-bit floats as such.
    is_packed = tensor.dtype == FLOAT4
    return tensor.view(torch.uint8).clone().view(tensor.dtype) if is_packed else tensor.clone()


def _restore(tensors: Mapping[str, torch.Tensor], text: str, name: str) -> OrderedDict[str, torch.Tensor]:
    try:
        record = json.loads(text)
        # Other tools add, drop and rename tensors and pass the header's notes on, so the tensors have the last word.
        known = {key: tensors[kept] for key, kept in record["ties"].items() if kept in tensors} | dict(tensors)
        state = OrderedDict((key, known[key]) for key in record["keys"] if key in known)
        state.update(known)
        set_metadata(state, record["metadata"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamageError(f"{name} has a damaged header ({error!r}). Download or copy it again.") from error
    return state
