import signal
import time

import trainhooks as th
from tests.ranks.launching import finish, start, torchrun
from tests.training import audit_findings

EXAMPLE = "examples/accelerate_loop.py"


def test_two_ranks_save_when_torchrun_is_terminated_and_carry_on(tmp_path):
    process = start(2, EXAMPLE, tmp_path, "--epochs=1000000", CUDA_VISIBLE_DEVICES="")
    while process.poll() is None and not (tmp_path / "epoch_1.json").exists():
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    assert "Stopped by SIGTERM and saved" in finish(process).stdout
    stopped = th.list_checkpoints(tmp_path)[-1]
    epochs = stopped.progress.epoch + 1
    done = torchrun(2, EXAMPLE, tmp_path, f"--epochs={epochs}", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, audit_findings(done.stdout)) == (0, []), done.stdout
    assert f"Resumed from {stopped.path}" in done.stdout
    assert f"Finished at step {4 * epochs}." in done.stdout
