import os

from tests.config.commands import ROOT, python
from tests.training import audit_findings


def test_demo_is_preempted_mid_epoch_and_ends_with_the_same_bits(tmp_path):
    result = python(ROOT / "examples/demo.py", cwd=tmp_path)
    assert (result.returncode, audit_findings(result.stdout)) == (0, []), result.stdout
    for expected in ("Stopped by SIGTERM", "exit status 75", "Resumed from preempted/iter_", "Identical, bit for bit"):
        assert expected in result.stdout
    assert os.listdir(tmp_path) == ["demo-report.html"]
    assert "was preempted by SIGTERM" in (tmp_path / "demo-report.html").read_text("utf-8")
