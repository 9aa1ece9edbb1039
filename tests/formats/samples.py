"""The sample checkpoints, bit-for-bit comparison, and a fresh process in which to measure memory."""

import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from safetensors.torch import load_file

SAMPLES = Path(__file__).parents[1] / "data" / "samples"


def expected(tool):
    return load_file(SAMPLES / tool / "expected.safetensors")


def copy_of(sample, folder):
    return Path(shutil.copytree(SAMPLES / sample, folder / "copy"))


def raw(tensor):
    if "float4" in str(tensor.dtype):  # torch 2.9 cannot copy these.
        return tensor.dtype, tensor.shape, tensor.view(torch.uint8).tolist()
    return tensor.dtype, tensor.shape, tensor.reshape(-1).clone().view(torch.uint8).tolist() if tensor.numel() else []


def assert_same(actual, wanted):
    assert {key: raw(value) for key, value in actual.items()} == {key: raw(value) for key, value in wanted.items()}


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def run_script(script, *arguments):
    """Run with `memory(field)` defined, in bytes from /proc/self/status, and return the lines printed."""
    preamble = (
        "import re, sys\n"
        "def memory(field):\n"
        "    return 1024 * int(re.search(field + r':\\s*(\\d+)', open('/proc/self/status').read())[1])\n"
    )
    command = [sys.executable, "-c", preamble + textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()
