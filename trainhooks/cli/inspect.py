"""``trainhooks inspect``: what one checkpoint holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from trainhooks import tools
from trainhooks.cli import console
from trainhooks.cli.options import add_reading_options, call, positive
from trainhooks.tools import TensorInfo
from trainhooks.tools.entries import shape_text
from trainhooks.wording import plural, printable, size_text

# Names come from the file, and each level of the tree is a level of recursion.
_MAX_DEPTH = 64


@dataclass
class _Module:
    children: dict[str, _Module] = field(default_factory=dict)
    below: list[TensorInfo] = field(default_factory=list)
    own: TensorInfo | None = None


def main(argv: Sequence[str]) -> int:
    parser = console.Parser(
        "inspect",
        "Show a checkpoint's modules and tensors, with ties, skipped tensors, NaN and Inf; then its trainer state.",
        "trainhooks inspect runs/demo/epoch_3\ntrainhooks inspect downloads/model.safetensors --depth 2",
    )
    parser.add_argument("path", metavar="CHECKPOINT", help="ours or another tool's; a run means its newest")
    parser.add_argument("--depth", type=positive, metavar="N", help="show N levels of the tree")
    add_reading_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(argv)
    found = call(tools.inspect, options)
    if options.json:
        console.print_json(asdict(found))
        return 0
    console.say(found.path, "bold")
    lines = list(_lines(_tree(found.tensors), "", options.depth or _MAX_DEPTH, top=True))
    console.table(["name", "shape", "dtype", "size", "notes"], lines, right=["size"])
    amounts = plural(len(found.tensors), "tensor"), plural(found.values, "value"), size_text(found.size)
    console.say(", ".join([*amounts, *_group_notes(found.tensors)]) + ".")
    _section("Trainer state", found.trainer_state)
    _section("Config", found.config)
    return 0


def _tree(rows: Sequence[TensorInfo]) -> _Module:
    root = _Module()
    for row in rows:
        module = root
        for part in row.name.split(".", _MAX_DEPTH - 1):
            module = module.children.setdefault(part, _Module())
            module.below.append(row)
        module.own = row
    return root


def _lines(parent: _Module, indent: str, depth: int, *, top: bool = False) -> Iterator[list[str]]:
    middle, last, onward = ("├─ ", "└─ ", "│  ") if printable("│") == "│" else ("|- ", "`- ", "|  ")
    for number, (name, module) in enumerate(parent.children.items(), 1):
        final = number == len(parent.children)
        label = indent + ("" if top else last if final else middle) + name
        if row := module.own:
            size = size_text(row.size) if row.size and not row.tied_to else ""
            notes = [f"tied to {row.tied_to}"] if row.tied_to else ["skipped"] if row.skipped else _bad_values([row])
            yield [label, "" if row.shape is None else shape_text(row.shape), row.dtype or "", size, ", ".join(notes)]
        if module.children:
            total = sum(item.size for item in module.below if not item.tied_to)
            folded = [plural(len(module.below), "tensor"), *_group_notes(module.below)] if depth == 1 else []
            yield [label, "", "", size_text(total) if total else "", ", ".join(folded)]
            if depth > 1:
                yield from _lines(module, indent + ("" if top else "   " if final else onward), depth - 1)


def _group_notes(rows: Sequence[TensorInfo]) -> list[str]:
    counts = {"tied": sum(bool(row.tied_to) for row in rows), "skipped": sum(bool(row.skipped) for row in rows)}
    notes = [f"{count} {word}" for word, count in counts.items() if count]
    return notes + _bad_values([row for row in rows if not row.tied_to])


def _bad_values(rows: Sequence[TensorInfo]) -> list[str]:
    counts = {"NaN": sum(row.nan for row in rows), "Inf": sum(row.inf for row in rows)}
    return [f"{count:,} {word}" for word, count in counts.items() if count]


def _section(title: str, content: Mapping[str, Any] | None) -> None:
    if content:
        console.say()
        console.table([title, ""], _flat(content, ""))


def _flat(content: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in content.items():
        if isinstance(value, Mapping) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _with_lists(value)


def _with_lists(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_lists(item) for key, item in value.items()}
    return list(map(_with_lists, value)) if isinstance(value, tuple) else value
