import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import scaling
from benchmarks.__main__ import main


def test_benchmarks_run_against_every_peer_and_clean_up(tmp_path):
    """Only that they run: speed is never asserted in a test."""
    options = ["--gigabytes=0.01", "--rounds=1", "--kept=6", f"--disk={tmp_path}", f"--chart={tmp_path}/chart.svg"]
    names = ["stall", "frozen", "processor_time", "foreground", "resume", "step", "kept", "audit"]
    command = [sys.executable, "-m", "benchmarks", *names, *options]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    for name in ("torch.save", "safetensors", "DCP async_save", "Accelerate", "Lightning", "torch.load", "beside 6"):
        assert f"| {name}" in output
    assert "| added to a save" in output
    assert [path.name for path in tmp_path.iterdir()] == ["chart.svg"]


def test_benchmarks_of_many_ranks_run(tmp_path):
    options = SimpleNamespace(folder=tmp_path, gigabytes=0.01, rounds=1)
    names = [row.name for row in (*scaling.ranks(options, counts=[2]), *scaling.thousand(options, count=8, blocks=1))]
    assert {"2 ranks, output/", "2 ranks, resume", "the manifest of 28 files"} <= set(names)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("stall --rounds=0", "above 0"),
        ("stall --disk=missing", "no such folder: missing"),
        ("stall --chart=missing/chart.svg", "no such folder: missing"),
        ("step --chart=chart.svg", "name one of them"),
    ],
)
def test_bad_arguments_are_refused_before_any_measuring(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments.split()])
    with pytest.raises(SystemExit):
        main()
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
