"""The manifest gives back what was written or a TrainhooksError, whatever was done to it."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.folder.hostile import ESCAPES, edited, seeded
from tests.folder.pairs import sealed
from trainhooks import DamageError, FormatError
from trainhooks.formats import manifest as manifests
from trainhooks.formats.manifest import Manifest, NewerFormatError, Progress, Ranking, Retention, StoredFile
from trainhooks.storage import Digest

MANIFEST = Manifest(
    Progress(3, 1200, 7),
    created_ns=5,
    metrics={"val/loss": 0.25, "größe": -math.inf},
    reasons=("best",),
    retention=Retention(True, 2, None, (Ranking("val/loss", "min", 1),)),
    files=(
        StoredFile("model", ".pth", Digest(1, "a" * 32)),
        StoredFile("trainer_state", "_t.pth", Digest(2, "b" * 32)),
    ),
)
DATA = manifests.encode(MANIFEST)
RECORD = json.loads(DATA)
HEAD = b'{"format": "trainhooks-checkpoint", "format_version": 1, '


@seeded(50)
@given(st.dictionaries(st.text(), st.floats()), st.lists(st.text()))
def test_any_metrics_and_reasons_come_back_from_strict_json(metrics, reasons):
    manifest = replace(MANIFEST, metrics=metrics, reasons=tuple(reasons))
    data = manifests.encode(manifest)
    json.loads(data, parse_constant=pytest.fail)
    assert repr(manifests.decode(data, "m.json")) == repr(manifest)


def test_every_flipped_bit_is_damage_and_still_known_for_a_manifest():
    for offset in range(len(DATA)):
        for bit in range(8):
            data = DATA[:offset] + bytes([DATA[offset] ^ 1 << bit]) + DATA[offset + 1 :]
            assert manifests.looks_like_manifest(data)
            with pytest.raises(DamageError):
                manifests.decode(data, "m.json")


def test_every_truncation_is_damage():
    for length in range(len(DATA)):
        with pytest.raises(DamageError, match=r"m\.json"):
            manifests.decode(DATA[:length], "m.json")


@pytest.mark.parametrize("data", [b"\xef\xbb\xbf" + DATA, DATA.replace(b"\n", b"\r\n")], ids=["BOM", "CRLF"])
def test_manifest_that_an_editor_saved_again_names_the_cause(data):
    with pytest.raises(DamageError, match="edited"):
        manifests.decode(data, "m.json")


@seeded(400)
@given(edited(RECORD))
def test_hostile_record_with_a_right_checksum_is_refused_or_sound(record):
    try:
        manifest = manifests.decode(sealed(record), "m.json")
    except FormatError as error:
        assert "m.json" in str(error)
        return
    assert all(".." not in file.suffix.split("/") and file.suffix[0] in "._" for file in manifest.files)
    assert repr(manifests.decode(manifests.encode(manifest), "m.json")) == repr(manifest)


@seeded(200)
@given(st.integers(0, len(DATA) - 60), st.integers(0, 20), st.binary(max_size=6))
def test_spliced_bytes_with_a_right_checksum_are_refused_or_parsed(start, length, junk):
    body = DATA[: DATA.index(b'"manifest_checksum"')]
    try:
        assert manifests.decode(sealed(body[:start] + junk + body[start + length :]), "m.json").files
    except FormatError as error:
        assert "m.json" in str(error)


@pytest.mark.parametrize("suffix", [*ESCAPES, ".json", ".a/b/c", "_" * 300])
def test_name_that_leaves_the_checkpoint_is_refused(suffix):
    record = {**RECORD, "files": [{**RECORD["files"][0], "suffix": suffix}, RECORD["files"][1]]}
    with pytest.raises(DamageError, match="leaves the checkpoint"):
        manifests.decode(sealed(record), "m.json")


@pytest.mark.parametrize("version", [3, 4, 9, 10**12])
def test_newer_version_says_to_upgrade_however_it_is_sealed(version):
    record = {**RECORD, "format_version": version}
    for data in (sealed(record), json.dumps(record).encode(), sealed(record) + bytes(manifests.MAX_BYTES)):
        with pytest.raises(NewerFormatError, match=f"version {version}.*Upgrade"):
            manifests.decode(data, "m.json")


def test_manifest_that_could_not_be_read_back_is_never_written():
    with pytest.raises(FormatError, match="out of range") as caught:
        manifests.encode(replace(MANIFEST, progress=Progress(step=-1)))
    assert not isinstance(caught.value, DamageError)


def test_limits_leave_room_for_ten_thousand_ranks_and_metrics():
    parts = [
        replace(file, suffix=f"{file.suffix}/__{rank}_0.distcp") for file in MANIFEST.files for rank in range(10_000)
    ]
    manifest = replace(MANIFEST, files=tuple(parts), metrics={f"val/class_{n}": n / 7 for n in range(10_000)})
    assert len(manifests.encode(manifest)) < manifests.MAX_BYTES / 3


UNDER_A_CAP = """
import resource, sys
from trainhooks.folder import catalogue, commit, outputs

cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (128 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for folder in sys.argv[1:]:
    assert commit.recover(folder) == [] and not outputs.verify_output(folder)
    print(*(damaged.problem for damaged in catalogue.scan(folder).damaged))
assert "torch" not in sys.modules
"""


def test_manifest_claim_and_output_record_past_the_limits_are_refused_under_a_memory_cap(tmp_path):
    cases = [
        ("larger than a manifest may be", HEAD, 8 << 30),
        ("nested more than 16 deep", sealed(HEAD + b'"a": ' + b"[" * 1_000_000), 0),
        ("more than 2,000,000 values", sealed(HEAD + b'"a": [' + b"[]," * 5_000_000 + b"[]], "), 0),
        ("not valid JSON", sealed(HEAD + b'"a": ' + b"9" * 1_000_000 + b", "), 0),
        ("fails its own checksum", b"[" + b"{}," * 5_000_000 + b"{}]", 0),
    ]
    folders = [tmp_path / str(number) for number in range(len(cases))]
    for folder, (_, content, holes) in zip(folders, cases, strict=True):
        folder.mkdir()
        with (folder / "epoch_1.json").open("wb") as file:
            file.truncate(file.write(content) + holes)
        for name in ("epoch_1_trainer_state.pth", ".epoch_2.trainhooks-claim", ".trainhooks.json"):
            (folder / name).hardlink_to(folder / "epoch_1.json")
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *folders], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    for line, (cause, *_) in zip(done.stdout.splitlines(), cases, strict=True):
        assert cause in line
