"""One target for each parser: a function of bytes that may raise only ``TrainhooksError``, and inputs to start from.

A target repairs the checksum or the container around its input, or the fuzzer would never get past that.
"""

import argparse
import contextlib
import io
import json
import pickle
import tempfile
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
import xxhash

from trainhooks import tools
from trainhooks.errors import TrainhooksError
from trainhooks.folder import commit, outputs, rollback
from trainhooks.formats import bounded_json, dcp, detect, huggingface, manifest, mindspore, plain, safetensors_file
from trainhooks.journal import lines
from trainhooks.state.public_config import public_config

DATA = Path(__file__).parents[1] / "data"
SEAL = b'"manifest_checksum"'


@dataclass(frozen=True)
class Target:
    parse: Callable[[bytes], object]
    seeds: list[bytes]

    def run(self, data: bytes) -> None:
        with contextlib.suppress(TrainhooksError):
            self.parse(data)


def files(*patterns):
    return [path.read_bytes() for pattern in patterns for path in sorted(DATA.glob(pattern))]


@contextlib.contextmanager
def folder_with(name, data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(data)
        yield folder


def sealed(data):
    body, found, _ = data.partition(SEAL)
    return body + SEAL + b': "%s"\n}\n' % xxhash.xxh3_128_hexdigest(body).encode() if found else data


def output_record(data):
    with folder_with(".trainhooks.json", sealed_json(data)) as folder:
        Path(folder, "pytorch_model.bin").touch()
        outputs.clear_temporaries(folder)
        with contextlib.suppress(TrainhooksError):
            outputs.verify_output(folder)


def claim(data):
    with folder_with(".epoch_1.trainhooks-claim", sealed(data)) as folder:
        commit.recover(folder)


def safetensors_header(header):
    return safetensors_file.read(io.BytesIO(len(header).to_bytes(8, "little") + header + bytes(8)), "x")


def safetensors_seeds():
    file = io.BytesIO()
    state = torch.nn.Linear(1, 1).state_dict()
    state["tied"] = state["weight"]
    safetensors_file.write(file, state)
    foreign = {"__metadata__": {"b": "a"}, "a": {"dtype": "F4", "shape": [2, 8], "data_offsets": [0, 8]}}
    return [file.getvalue()[8:-8], json.dumps(foreign).encode()]


def mindspore_seeds():
    state = {"model": torch.nn.Linear(1, 1).state_dict(), 3: [(1.5, None), b"a", "text", torch.ones(1).numpy()]}
    with tempfile.TemporaryDirectory() as folder:
        nested = Path(mindspore.save_mindspore_checkpoint(state, folder, 1)).read_bytes()
    return [nested.partition(b"crc_num")[0], *files("samples/mindspore/*.ckpt")]


def dcp_metadata(data):
    metadata = dcp.read_metadata(io.BytesIO(data), "x")
    return dcp.nest(metadata, lambda key: dcp.meta_tensor(metadata, key))


def torch_pickle(pickled):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in {"data.pkl": pickled, "version": b"3\n", "data/0": bytes(16)}.items():
            archive.writestr(f"archive/{name}", data)
    return detect.read_file(file, "x")


def pickle_seeds():
    foreign = [argparse.Namespace(a=1), np.arange(2), np.array([None]), np.float32(1), Path("a"), {1}, b"", b"a"]
    file = io.BytesIO()
    torch.save({"state_dict": OrderedDict(w=torch.ones(4)), "meta": foreign}, file)
    return [zipfile.ZipFile(file).read("archive/data.pkl"), *(pickle.dumps([item], 2) for item in foreign)]


KINDS = [
    "ndarray",
    "numpy_scalar",
    "bytes",
    "bytearray",
    "BytesIO",
    "set",
    "frozenset",
    "deque",
    "defaultdict",
    "range",
    "int",
    "path",
]
FIELDS = ["items", "data", "dtype", "shape", "maxlen", "factory", "hex", "text"]
LEAVES = [None, 0, 1, -1, 8, 1 << 70, 0.5, "", "list", "0xf", "<f8", "|O", "|V0", "<U1", "<M8[s]", "i4,(", "\0"]
LEAVES += [torch.zeros(8, dtype=torch.uint8), torch.zeros(0), torch.zeros(1, dtype=torch.bfloat16)]
LEAVES += [torch.zeros(1, requires_grad=True), torch.zeros(1, device="meta")]


def tree(choices: Iterator[int], depth=0):
    """Spell the bytes as a tree of the kind that ``torch.load`` returns."""
    count, kind = divmod(next(choices, 0), 4)
    if kind == 0 or depth > 8:
        return LEAVES[count % len(LEAVES)]
    if kind == 1:
        return [tree(choices, depth + 1) for _ in range(count % 4)]
    if kind == 2:
        fields = {FIELDS[next(choices, 0) % len(FIELDS)]: tree(choices, depth + 1) for _ in range(count // 16 + 1)}
        return {plain.TAG: KINDS[count % 16 % len(KINDS)], **fields}
    value = tree(choices, depth + 1)
    # A pickle can nest without limit, and hold one list in many places.
    for _ in range(1000 if count == 63 else count):
        value = [value, value]
    return value


def config_text(data):
    text = data.decode(errors="replace")
    # Repeating the text makes a pattern that is slower than linear run into the time limit. That is slow in any
    # case, so one input in 64 gets it.
    repeats = 100_000 // len(text) if text.startswith("*") and zlib.crc32(data) % 64 == 0 else 1
    return public_config({text: "x", "a": text.removeprefix("*") * repeats, "b": text.split()})


def journal(data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "journal").mkdir()
        for number, part in enumerate(data.split(b"\n\n")[:3], 1):
            Path(lines.path_of(folder, number, 0)).write_bytes(part + b"\n")
        return tools.history(folder), tools.status(folder)


def journal_seed():
    first = [lines.Launched(1.0, 0, 0, "a", 1, config={"a": {"b": 1}}), lines.row_of(1, 0, {"loss": 0.5})]
    first += [lines.Saved(2.0, 1, 0, "iter_1", ("best",)), lines.Beat(3.0, 1, 0, 0.1, 0.1, 1, "failed", "x")]
    second = [lines.Launched(4.0, 1, 0, "a", 2, continues=1), lines.Beat(5.0, 1, 0)]
    return b"\n".join(b"".join(map(lines.encode, launch)) for launch in (first, second))


def sealed_json(data):
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(data), dict) and fields.pop("checksum", None):
            checksum = xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True).encode())
            return json.dumps({**fields, "checksum": checksum}).encode()
    return data


def decision(data):
    with folder_with(rollback.NAME, sealed_json(data)) as folder:
        return rollback.read(folder)


DECISION = rollback.Decision("a", 1, "iter_1", (1, 0, 1, 5), "x", (rollback.Skip(1, 0, 2),), ())
MANIFESTS = files("format_*/*/iter_7.json")
MANIFESTS.append(manifest.encode(replace(manifest.decode(MANIFESTS[0], "x"), version=manifest.FORMAT_VERSION)))
INDEXES = files("samples/*/model/*.index.json")
TARGETS = {
    "torch_pickle": Target(torch_pickle, pickle_seeds()),
    "plain": Target(lambda data: plain.decode(tree(iter(data))), [bytes([22, 0, 5, 4]), bytes([10, 1, 68])]),
    "dcp_metadata": Target(dcp_metadata, files("samples/dcp/checkpoint/.metadata")),
    "mindspore": Target(lambda data: mindspore.read(io.BytesIO(data), "x"), mindspore_seeds()),
    "safetensors_header": Target(safetensors_header, safetensors_seeds()),
    "torch_file": Target(
        lambda data: detect.read_file(io.BytesIO(data), "x"),
        files("samples/legacy/model.pth", "samples/modelscope/epoch_2.pth"),
    ),
    "manifest": Target(lambda data: manifest.decode(sealed(data), "x"), MANIFESTS),
    "output_record": Target(output_record, files("format_*/*/output/.trainhooks.json")),
    "claim": Target(claim, [b'[".pth", "_trainer_state.pth", "_shards/a"]', *MANIFESTS]),
    "journal": Target(journal, [journal_seed()]),
    "decision": Target(decision, [json.dumps({**asdict(DECISION), "checksum": "x"}).encode()]),
    "shard_index": Target(lambda data: huggingface.read_index(io.BytesIO(data), "x"), INDEXES),
    "bounded_json": Target(
        lambda data: bounded_json.parse(data, "x", 16),
        [b'{"a": [1e9, "\\"", null], "a": [1e9, "\\"", null]}', '{"a": 1}'.encode("utf-16")],
    ),
    "secrets": Target(
        config_text,
        [b"curl -u a:b https://a:b@c/hooks/d?sig=e --token f", b"*a:b@c ", b"*://a", b"*?key", b"*eyJa-", b"*pw='"],
    ),
}
