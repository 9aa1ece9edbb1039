"""Preempt a training run in the middle of an epoch, run the same command again, and compare with an unbroken run."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import trainhooks as th

STOP_AT_STEP = 200
READY = "ready for the signal"
LEAST_ACCURACY = 0.95
REPORT = "demo-report.html"


class WaitForTheSignal(th.Hook):
    """Holds training at one step until standard input ends, so that the signal lands there on any machine."""

    def before_step(self, context):
        if context.progress.step + 1 == STOP_AT_STEP:
            print(READY, flush=True)
            sys.stdin.read()


def start(folder, run_dir, stdin=subprocess.DEVNULL):
    arguments = [f"run_dir={run_dir}", "+hooks.wait._target_=demo.WaitForTheSignal"]
    path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-m", "trainhooks", "train", *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def follow(job, folder, expected_status, lines=None):
    with job:
        for line in job.stdout if lines is None else [*job.stdout][-lines:]:
            if line.strip() != READY:
                print("   ", line.rstrip().replace(f"{folder}/", ""))
            elif job.stdin is not None:
                print(f"    --> kill -TERM {job.pid}")
                job.send_signal(signal.SIGTERM)
                job.stdin.close()
    print(f"    exit status {job.returncode}\n")
    if job.returncode != expected_status:
        sys.exit(f"FAILED: expected exit status {expected_status}.")


def compare(folder):
    runs = [folder / "preempted", folder / "unbroken"]
    resumed, unbroken = (th.load_weights(run / "output") for run in runs)
    different = [name for name in unbroken if resumed[name].numpy().tobytes() != unbroken[name].numpy().tobytes()]
    scores = [th.list_checkpoints(run)[-1].metrics for run in runs]
    for run, score in zip(runs, scores, strict=True):
        print(f"    {run.name:<10} validation loss {score['val/loss']:.9f}, accuracy {score['val/accuracy']:.1%}")
    if different or scores[0] != scores[1]:
        sys.exit(f"FAILED: the runs differ in {', '.join(different) or 'their metrics'}.")
    if scores[0]["val/accuracy"] < LEAST_ACCURACY:
        sys.exit(f"FAILED: the accuracy is below {LEAST_ACCURACY:.0%}.")
    values = sum(tensor.numel() for tensor in unbroken.values())
    print(f"\nIdentical, bit for bit: all {values:,} values in {len(unbroken)} tensors.")


def report(folder):
    try:
        print(f"    Open {th.tools.report(folder / 'preempted', output=REPORT).path} in a browser.")
    except th.UsageError as error:
        print(f"    {error}")


def main():
    sys.stdout.reconfigure(line_buffering=True)
    print("A convolutional net with dropout, BatchNorm and augmentation, on 1,797 handwritten digits.\n")
    with tempfile.TemporaryDirectory(prefix="trainhooks-demo-") as name:
        folder = Path(name).resolve()
        with start(folder, "unbroken") as unbroken:
            print("1. trainhooks train run_dir=preempted, with a SIGTERM in the middle of an epoch")
            follow(start(folder, "preempted", stdin=subprocess.PIPE), folder, 75)
            print("2. The same command again")
            follow(start(folder, "preempted"), folder, 0)
            print("3. Meanwhile, left alone: trainhooks train run_dir=unbroken")
            follow(unbroken, folder, 0, lines=2)
        print("4. The two runs' final weights")
        compare(folder)
        print(f"\n5. trainhooks report preempted -o {REPORT}")
        report(folder)


if __name__ == "__main__":
    main()
