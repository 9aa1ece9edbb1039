from tests.config.commands import ROOT, python
from tests.training import audit_findings, contents, names


def test_own_app_sweeps_into_stable_folders_with_our_hook_configs(tmp_path):
    command = [ROOT / "examples/hydra_app/app.py", "--multirun", "lr=0.1,0.05", "hydra.job.chdir=true"]
    first = python(*command, cwd=tmp_path)
    assert (first.returncode, "named after this launch" in first.stdout) == (0, False), first.stdout
    assert audit_findings(first.stdout) == []
    for member in ("lr-0.1", "lr-0.05"):
        assert names(tmp_path / "runs/hydra_app" / member) == ["epoch_4", "epoch_5"]
        assert (tmp_path / "runs/hydra_app" / member / "output_best/model.safetensors").is_file()
    before = contents(tmp_path / "runs")
    assert python(*command, cwd=tmp_path).stdout.count("Resumed from") == 2
    assert contents(tmp_path / "runs") == before
