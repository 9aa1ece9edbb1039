import subprocess
import sys
from pathlib import Path


def test_under_real_kills_and_damage_the_attached_trainer_ends_with_the_same_bits(tmp_path):
    options = ["--trials=1", f"--disk={tmp_path}"]
    command = [sys.executable, "-m", "benchmarks.hf_trainer", *options]
    rows = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).splitlines()

    assert sum("| Trainer, attach | 1 | 0 | 0 |" in row for row in rows) == 3
    assert not list(tmp_path.iterdir())
