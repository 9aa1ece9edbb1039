"""``trainhooks export``: weights from any checkpoint, cut, merged, averaged and cast, into another format."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from trainhooks import storage, tools
from trainhooks.cli import console
from trainhooks.cli.options import add_ranking_options, add_reading_options, call, positive
from trainhooks.errors import UsageError
from trainhooks.tools.destination import FORMATS
from trainhooks.weights.kernels import CkptRenameKernel
from trainhooks.wording import plural, size_text


def main(argv: Sequence[str]) -> int:
    options = _parser().parse_args(argv)
    done = call(tools.export, options)
    if options.json:
        console.print_json(asdict(done))
    else:
        names = ", ".join(map(storage.basename, done.sources))
        origin = done.sources[0] if len(done.sources) == 1 else f"the mean of {names}"
        amount = f"{plural(done.tensors, 'tensor')}, {size_text(done.size)}"
        console.say(f"Wrote {done.path} ({done.format}; {amount}) from {origin}.")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = console.Parser(
        "export",
        "Write a checkpoint's weights as .safetensors, .pth, MindSpore .ckpt or a Hugging Face folder.\n"
        "In order: pick, include and exclude, merge the base, average, cast, rename.",
        "trainhooks export runs/demo model.safetensors --pick best --cast bfloat16\n"
        "trainhooks export runs/demo soup.pth --pick last --average 3\n"
        "trainhooks export runs/lora merged/ --base pretrained/ --merge --max-shard-size 2GB\n"
        "trainhooks export last.ckpt encoder.pth --include 'encoder.*' --rename encoder=",
    )
    parser.add_argument("source", metavar="SOURCE", help="a run folder, or a checkpoint of ours or of another tool")
    parser.add_argument("destination", metavar="DEST", help="a file, whose ending gives the format, or a folder")
    parser.add_argument("--pick", choices=("last", "best"), help="which of a run's checkpoints (default: last)")
    add_ranking_options(parser)
    parser.add_argument("--average", type=positive, default=1, metavar="K", help="the mean of the last or best K")
    add_reading_options(parser)
    left_out = parser.add_mutually_exclusive_group()
    left_out.add_argument("--base", metavar="PATH", help="the weights that hold the tensors which the run skipped")
    left_out.add_argument("--partial", action="store_true", help="export without the skipped tensors")
    parser.add_argument("--merge", action="store_true", help="fold a PEFT model's adapter into its weights")
    parser.add_argument("--adapter", metavar="NAME", help="the adapter to merge (default: the active one)")
    parser.add_argument("--cast", metavar="DTYPE", help="cast floating tensors, for example to bfloat16 or bf16")
    for flag, regex, text in (("--rename", False, "replace a prefix"), ("--rename-regex", True, "do as re.sub does")):
        parser.add_argument(
            flag,
            dest="rename",
            action="append",
            default=[],
            type=partial(_rename_kernel, regex=regex),
            metavar="OLD=NEW",
            help=f"{text}; may be repeated",
        )
    parser.add_argument("--format", choices=FORMATS, help="for a DEST whose name does not say")
    parser.add_argument("--max-shard-size", metavar="SIZE", help="for a folder (default: 5GB)")
    parser.add_argument("--force", action="store_true", help="replace what is at DEST")
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _rename_kernel(rule: str, regex: bool) -> CkptRenameKernel:
    # Split at the last equals sign, because a lookahead in a regular expression has one too.
    old, equals, new = rule.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected OLD=NEW, such as backbone=encoder, not {rule!r}")
    try:
        return CkptRenameKernel(old, new, regex)
    except UsageError as error:
        raise argparse.ArgumentTypeError(f"{rule!r} is no valid substitution: {error.__cause__}") from error
