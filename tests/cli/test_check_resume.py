import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch

import trainhooks as th
from trainhooks.cli import main
from trainhooks.hooks.probe import PLAN_VARIABLE

SCRIPTS = Path(__file__).parent / "resume_scripts"
TRAIN = str(SCRIPTS / "train.py")


@pytest.fixture(scope="module")
def python():
    """The words that stand in for `python`."""
    # Not in tmp_path, which may be too long for a socket's name.
    with tempfile.TemporaryDirectory() as folder:
        words = [str(SCRIPTS / "warm.py"), os.path.join(folder, "socket")]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        with subprocess.Popen([sys.executable, "-u", *words], stdout=subprocess.PIPE, env=environment) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield [sys.executable, "-S", *words]
            finally:
                server.kill()


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


@pytest.fixture
def run(capsys, scratch, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(*words):
        status = main(["check-resume", "--temp-dir", str(scratch), *words])
        assert "--keep" in words or not list(scratch.iterdir())
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def check(run, python):
    def check(*changes, options=()):
        status, out, err = run("--json", *options, "--", *python, TRAIN, "{run_dir}", *changes)
        assert status in (0, 1), err
        result = json.loads(out)
        assert (status == 0) == (result["verdict"] == "exact")
        return result

    return check


def stops(result):
    return [(stop["stage"], stop["step"]) for stop in result["stops"]]


def test_script_that_registers_everything_is_exact_at_each_kind_of_stop(check):
    result = check()
    assert result["verdict"] == "exact", result
    assert stops(result) == [("step", 1), ("epoch", 4), ("step", 8), ("step", 9)]
    assert (result["steps"], result["launches"], result["difference"]) == (12, 6, None)
    (note,) = result["notes"]
    assert "mean_loss" in note


@pytest.mark.parametrize(
    ("mistake", "stop", "name", "step", "remedy"),
    [
        ("no_scheduler", 1, "learning_rate", 3, "lr_scheduler=scheduler"),
        ("no_ema", 1, "weights", 2, "components={'ema': ema}"),
        ("no_generators", 6, "batch", 7, "Pass that generator"),
        ("no_optimizer no_audit", 1, "weights", 2, "optimizer=optimizer"),
        ("meter_forgets no_audit", 1, "per_rank_components.meter", 2, "load_state_dict"),
        ("hook_forgets no_audit", 1, "hooks.Counter", 2, "load_state_dict"),
        ("stays_in_eval no_audit", 6, "random.torch", 7, "model.train()"),
        ("freezes_once no_audit", 6, "weights", 7, "epoch >= 3"),
        ("draws_late", 1, "random.torch", 2, "last"),
        ("own_batches", 1, "random.torch", 2, "run.batches"),
        ("own_epochs", 6, "position", 12, "run.epochs"),
    ],
)
def test_planted_mistake_is_found_and_named(check, mistake, stop, name, step, remedy):
    result = check(*mistake.split(), options=["--at-steps", str(stop)])
    assert result["verdict"] == "not_exact", result
    assert (result["difference"]["name"], result["difference"]["step"]) == (name, step)
    assert remedy in result["remedy"]


@pytest.mark.parametrize(
    ("mistake", "name", "key", "cause"),
    [
        ("resets_meter", "per_rank_components.meter", "total", "'total' was restored, and then reset"),
        ("bumps_meter", "per_rank_components.meter", "total", "'total' was restored, and then changed"),
        ("counts_late", "per_rank_components.meter", "total", "in code that a resume skips"),
        ("counts_calls no_audit", "weights", "0.weight", "was different before that: model.1.calls."),
        ("iterates", "weights", "0.weight", "The audit could not bring back model.1.numbers."),
    ],
)
def test_first_key_that_differs_is_named_with_what_became_of_it(check, mistake, name, key, cause):
    result = check(*mistake.split(), options=["--steps", "4", "--at-steps", "2"])
    assert (result["difference"]["name"], result["difference"]["key"]) == (name, key)
    assert f"(key {key!r}" in result["summary"]
    assert cause in result["cause"]


def test_findings_of_the_audit_are_passed_on_once_even_if_they_did_no_harm(run, python):
    status, out, _ = run("--steps", "3", "--at-steps", "2", "--", *python, TRAIN, "{run_dir}", "iterates_idly")
    assert (status, out.count("Audit: ")) == (0, 1)
    assert "Audit: model.1.numbers has changed" in out


def test_report_tells_where_it_stopped_what_differed_and_what_to_do(run, python):
    status, out, err = run("--", *python, TRAIN, "{run_dir}", "no_scheduler")
    assert status == 1
    assert out.startswith("not exact\nAfter a stop at the end of step 1, ")
    assert "the learning rate (0.1 instead of 0.05), at the end of step 3" in out
    assert "Also different there: the optimizer's state.\nLikely cause: A scheduler was not given to Run" in out
    assert "The weights differ from the end of step 4" in out
    assert "Launch 4: unbroken again" in err


@pytest.mark.parametrize(("mistake", "remedy"), [("no_seed", "torch.manual_seed"), ("numpy_without_seed", "numpy.ra")])
def test_script_without_a_seed_is_not_blamed_on_the_resume(check, mistake, remedy):
    result = check(mistake)
    assert (result["verdict"], result["launches"], result["stops"]) == ("not_deterministic", 2, [])
    assert remedy in result["remedy"]


def test_script_that_varies_only_after_the_first_stop_is_not_blamed_on_the_resume(check):
    result = check("varies_late", options=["--at-steps", "2"])
    assert (result["verdict"], result["launches"]) == ("not_deterministic", 4)
    assert (result["difference"]["name"], result["difference"]["step"]) == ("weights", 6)


def test_unseeded_draws_that_change_nothing_are_only_noted(check):
    result = check("idle_draws", options=["--at-epochs", "1"])
    assert result["verdict"] == "exact"
    assert result["notes"] == ["Drawn from without a seed, with no effect on training: python."]


def test_clock_in_a_component_is_named_as_plain_text_and_can_be_ignored(run, check, python):
    status, out, _ = run("--", *python, TRAIN, "{run_dir}", "timer")
    assert status == 1
    assert "--ignore 'components.[red]timer\\x1b'" in out
    assert check("timer", options=["--ignore", "*timer*", "--at-steps", "2"])["verdict"] == "exact"


@pytest.mark.parametrize(
    ("mistake", "cause"), [("folder_per_launch", "looked in {run_dir}/"), ("clears_folder", "gone")]
)
def test_script_that_starts_again_is_told_so(check, mistake, cause):
    result = check(mistake)
    assert result["verdict"] == "not_resumed"
    assert cause in result["cause"]


def test_real_run_folder_is_never_touched(run, python, tmp_path):
    status, out, _ = run("--", *python, TRAIN, str(tmp_path / "real"), "{run_dir}")
    assert status == 1
    assert out.startswith(f"not resumed\nThe script's run folder or mirror is {tmp_path / 'real'}")
    assert not (tmp_path / "real").exists()


def test_script_that_crashes_only_on_a_resume_is_a_finding(check):
    result = check("needs_new_folder")
    assert result["verdict"] == "resume_failed"
    assert result["output"][-1].startswith("FileExistsError")


def test_check_is_bounded_and_its_runs_can_be_kept(check):
    result = check(options=["--steps", "3", "--keep"])
    assert (result["verdict"], result["steps"], stops(result)) == ("exact", 3, [("step", 1), ("step", 2)])
    kept = Path(result["kept"])
    for name in ("unbroken", "current"):
        assert th.list_checkpoints(kept / name / "run")[-1].progress.step == 3
    assert "Stopped by check-resume" in (kept / "launch_2" / "output.log").read_text()


def test_only_the_first_run_is_checked_even_from_its_very_end(check):
    result = check("second_run", options=["--at-steps", "12", "--at-epochs", "3"])
    assert (result["verdict"], stops(result)) == ("exact", [("step", 12), ("epoch", 12)])
    assert "Only the first Run" in result["notes"][0]


def test_probe_does_not_change_the_training(check, python, tmp_path):
    kept = Path(check("saves", options=["--at-steps", "5", "--keep"])["kept"])
    subprocess.run([*python, TRAIN, tmp_path / "plain", "saves"], check=True)
    plain, probed = (th.load_weights(path / "epoch_3.pth") for path in (tmp_path / "plain", kept / "current" / "run"))
    torch.testing.assert_close(probed, plain, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "must have {run_dir}"),
        (["--", "python", "train.py"], "must have {run_dir}"),
        (["--", "python train.py {run_dir}"], "Cannot start"),
        (["--", sys.executable, "-c", "print('hello')", "{run_dir}"], "without opening a trainhooks.Run"),
        (["--", sys.executable, "-c", "import os; os.kill(os.getpid(), 9)", "{run_dir}"], "killed by signal 9"),
        (["--at-steps", "2,x", "--", "true", "{run_dir}"], "'x' is not a whole number"),
        (["--steps", "5", "--at-steps", "5", "--", "true", "{run_dir}"], "leaves no step"),
        (["--temp-dir", os.devnull, "--", "true", "{run_dir}"], "Cannot make a folder"),
    ],
)
def test_bad_usage_is_explained(run, words, message):
    status, out, err = run(*words)
    assert (status, out) == (2, "")
    assert message in err
    assert "Traceback" not in err


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ([], "crashes", "  | RuntimeError: [bold]out of luck\\x1b[2J"),
        ([], "no_step_end", "Call run.step_end()"),
        (["--at-epochs", "4"], "", "epoch 4. Choose from 1 to 3."),
        (["--ignore", "ema"], "", "components.ema"),
    ],
)
def test_script_that_cannot_be_checked_is_explained_after_one_launch(run, python, options, change, message):
    status, out, err = run(*options, "--", *python, TRAIN, "{run_dir}", change)
    assert (status, out) == (2, "")
    assert message in err
    assert "Launch 2" not in err


def test_help_has_an_example(run):
    status, out, _ = run("--help")
    assert status == 0
    assert "trainhooks check-resume -- python train.py --out {run_dir}" in out


def test_stray_variable_is_refused_by_name(monkeypatch, tmp_path):
    monkeypatch.setenv(PLAN_VARIABLE, "1")
    with pytest.raises(th.UsageError, match=PLAN_VARIABLE):
        th.Run(tmp_path, model=torch.nn.Linear(1, 1))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interruption_ends_the_command_with_its_workers_and_nothing_else(number, scratch, tmp_path):
    pids = tmp_path / "pids"
    script = (
        "import os, pathlib, subprocess, sys\n"
        "worker = subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
        "pathlib.Path(sys.argv[1]).write_text(f'{os.getpid()} {worker.pid}')\n"
        "worker.wait()"
    )
    # A shell's background job inherits an ignored SIGINT.
    entry = "import signal, sys, trainhooks.cli as c; signal.signal(2, signal.default_int_handler); sys.exit(c.main())"
    words = ["check-resume", "--temp-dir", scratch, "--", sys.executable, "-c", script, pids, "{run_dir}"]
    bystander = subprocess.Popen(["sleep", "600"])
    checker = subprocess.Popen([sys.executable, "-c", entry, *words], stderr=subprocess.PIPE, text=True)
    try:
        while not (pids.exists() and pids.read_text()):
            assert checker.poll() is None
            time.sleep(0.05)
        family = [psutil.Process(int(pid)) for pid in pids.read_text().split()]
        checker.send_signal(number)
        assert "Traceback" not in checker.communicate(timeout=120)[1]
        assert checker.returncode == 128 + number
        assert all(not member.is_running() or member.status() == psutil.STATUS_ZOMBIE for member in family)
        assert bystander.poll() is None
        assert not list(scratch.iterdir())
    finally:
        for process in (bystander, checker):
            process.kill()
            process.wait()


@pytest.fixture
def torchrun(python, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    forked = ["--start-method=fork", "--run-path"]
    return [*python, find_spec("torch.distributed.run").origin, "--nproc-per-node=2", *address, *forked]


def test_job_under_torchrun_is_exact_although_torchrun_exits_with_1(run, torchrun):
    status, out, err = run("--json", "--steps", "6", "--at-steps", "2", "--", *torchrun, TRAIN, "{run_dir}")
    assert status == 0, out + err
    assert json.loads(out)["ranks"] == 2


def test_mistake_on_one_rank_is_found_under_torchrun(run, torchrun):
    command = [*torchrun, TRAIN, "{run_dir}", "no_generators_on_rank_1"]
    status, out, err = run("--json", "--steps", "6", "--at-epochs", "1", "--", *command)
    assert status == 1, err
    place = {"step": 5, "stage": "batch", "rank": 1}
    assert json.loads(out)["difference"] == {"name": "batch", "key": None, **place, "also": []}


def test_crash_under_torchrun_shows_the_error_of_the_worker(run, torchrun):
    status, _, err = run("--", *torchrun, TRAIN, "{run_dir}", "crashes")
    assert status == 2
    assert "after step 2 (RuntimeError: [bold]out of luck" in err


def test_packaged_trainer_is_exact(run, python):
    command = [*python, find_spec("trainhooks.__main__").origin, "train", "run_dir={run_dir}"]
    status, out, err = run("--steps", "5", "--at-steps", "3", "--", *command)
    assert (status, out.splitlines()[0]) == (0, "exact"), out + err
