"""``trainhooks diff``: which weights differ between two checkpoints, and by how much."""

from __future__ import annotations

import argparse
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import torch

from trainhooks.cli import console
from trainhooks.cli.entries import Dense, Entry, Skipped, dtype_name, shape_text, wide_pieces
from trainhooks.cli.source import add_key_option, add_selection_options, add_trust_option, open_source, selected
from trainhooks.tensors.fingerprints import fingerprint

_SHOWN = 40
_STRUCTURAL = ("only in A", "only in B", "shape")


@dataclass(frozen=True)
class _Difference:
    """``relative`` is the norm of the change over the norm in A. Values that are NaN in both have not changed."""

    name: str
    kind: str
    a: str | None
    b: str | None
    changed: int | None = None
    values: int | None = None
    max_abs: float | None = None
    relative: float | None = None


@dataclass(frozen=True)
class _Tolerance:
    atol: float
    rtol: float


def main(argv: Sequence[str]) -> int:
    options = _parser().parse_args(argv)
    a = open_source(options.a, trusted=options.trusted, keys=options.key_a or options.key)
    b = open_source(options.b, trusted=options.trusted, keys=options.key_b or options.key)
    names = selected(list({**a.entries, **b.entries}), options)
    exact = options.atol is None and options.rtol is None
    tolerance = None if exact else _Tolerance(options.atol or 0.0, options.rtol or 0.0)
    differences = []
    with console.progress("Comparing", len(names)) as advance:
        for name in names:
            if found := _compare(name, a.entries.get(name), b.entries.get(name), tolerance):
                differences.append(found)
            advance(1)
    differences.sort(key=_importance)
    same = len(names) - len(differences)
    if options.json:
        console.print_json({"a": a.path, "b": b.path, "same": same, "differences": list(map(asdict, differences))})
    else:
        console.say(f"A: {a.path}")
        console.say(f"B: {b.path}")
        _show(differences, same, exact=exact, limit=None if options.all else _SHOWN)
    return int(bool(differences))


def _parser() -> argparse.ArgumentParser:
    parser = console.Parser(
        "diff",
        "Compare the weights of two checkpoints in any formats: bit for bit, unless a tolerance is given.",
        "trainhooks diff runs/demo/epoch_2 runs/demo/epoch_3\ntrainhooks diff runs/demo half.safetensors --rtol 0.01",
    )
    parser.add_argument("a", metavar="A", help="ours or another tool's; a run means its newest")
    parser.add_argument("b", metavar="B")
    add_key_option(parser)
    for side in "ab":
        parser.add_argument(f"--key-{side}", action="append", metavar="KEY", help=f"as --key, for {side.upper()} alone")
    add_selection_options(parser)
    parser.add_argument("--atol", type=_not_negative, help="accept |B - A| <= atol + rtol * |A|, and other dtypes")
    parser.add_argument("--rtol", type=_not_negative)
    parser.add_argument("--all", action="store_true", help=f"list more than {_SHOWN} differences")
    add_trust_option(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _not_negative(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number from 0 up, not {text!r}")


def _compare(name: str, a: Entry | None, b: Entry | None, tolerance: _Tolerance | None) -> _Difference | None:
    found = _Difference(name, "values", _describe(a), _describe(b))
    if a is None or b is None:
        return replace(found, kind="only in B" if a is None else "only in A")
    if not (isinstance(a, Dense) and isinstance(b, Dense) and a.is_number and b.is_number):
        return None if _fingerprint(a) == _fingerprint(b) else found
    if a.shape != b.shape:
        return replace(found, kind="shape")
    first, second = a.read(), b.read()
    if a.dtype == b.dtype and fingerprint(first) == fingerprint(second):
        return None
    found = _measure(found, first, second, tolerance or _Tolerance(0.0, 0.0))
    if tolerance is not None:
        return found if found.changed else None
    # Equal values may still differ in their bits: a zero's sign, or a NaN's payload.
    return replace(found, kind="dtype" if a.dtype != b.dtype else "values" if found.changed else "bits")


def _measure(found: _Difference, first: torch.Tensor, second: torch.Tensor, tolerance: _Tolerance) -> _Difference:
    changed, largest, moved, norm = 0, torch.zeros((), dtype=torch.float64), 0.0, 0.0
    if first.numel():
        for a, b in zip(wide_pieces(first), wide_pieces(second), strict=True):
            equal = (a == b) | (a.isnan() & b.isnan())
            distance, magnitude = (b - a).abs().masked_fill_(equal, 0), a.abs().nan_to_num_(0, 0)
            changed += int((~(distance <= tolerance.atol + tolerance.rtol * magnitude)).sum())
            largest = torch.maximum(largest, distance.max())
            moved, norm = moved + float(distance.square().sum()), norm + float(magnitude.square().sum())
    if first.dtype == second.dtype == torch.int64 and not (tolerance.atol or tolerance.rtol):
        # Doubles cannot tell large integers apart.
        changed = int((first != second).sum())
    relative = math.sqrt(moved / norm) if norm else math.inf if moved else 0.0
    return replace(found, changed=changed, values=first.numel(), max_abs=float(largest), relative=relative)


def _fingerprint(entry: Entry) -> str:
    return entry.fingerprint if isinstance(entry, Skipped) else fingerprint(entry.read())


def _describe(entry: Entry | None) -> str | None:
    if entry is None:
        return None
    if isinstance(entry, Dense):
        return f"{dtype_name(entry.dtype)} {shape_text(entry.shape)}"
    return "skipped" if isinstance(entry, Skipped) else type(entry.value).__name__


def _importance(difference: _Difference) -> tuple[bool, float]:
    """Keys and shapes first, then the largest change."""
    relative = difference.relative or 0.0
    return difference.kind not in _STRUCTURAL, -math.inf if math.isnan(relative) else -relative


def _show(differences: Sequence[_Difference], same: int, *, exact: bool, limit: int | None) -> None:
    if not differences:
        console.say(
            f"The same{', bit for bit' if exact else ' within the tolerance'}: {console.plural(same, 'tensor')}."
        )
        return
    numbers = ["changed", "max abs", "relative"]
    console.table(
        ["name", "difference", "A", "B", *numbers],
        [
            [
                item.name,
                item.kind,
                item.a or "",
                item.b or "",
                "" if item.changed is None else f"{item.changed:,} of {item.values:,}",
                *("" if value is None else f"{value:.3g}" for value in (item.max_abs, item.relative)),
            ]
            for item in differences[:limit]
        ],
        right=numbers,
    )
    kinds = ", ".join(f"{kind}: {count}" for kind, count in Counter(item.kind for item in differences).items())
    more = " --all lists every one." if limit and len(differences) > limit else ""
    console.say(f"{len(differences)} different ({kinds}), {same} the same.{more}")
