"""One job on both hosts, submitted once with the example script, and the faults that can be done to it.

A fault ends by undoing only what it did itself, such as the cut in the link. Nothing here restarts the job.
"""

import statistics
import sys
import time

import torch

from tests.cluster.job import TIMEOUT
from tests.cluster.slurm import ENDINGS, EXAMPLES, HOSTS
from tests.cluster.store import start_store

STEP_SECONDS = 0.1

_JOB = (sys.executable, "-m", "tests.cluster.job")
_ON_THE_HEAD = ("torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--no-python")
_SAID = "trainhooks launch: "


class Training:
    def __init__(self, cluster, random):
        self.cluster, self.random = cluster, random
        self.folder = f"{start_store(cluster)}/run"
        self.began = time.monotonic()
        script = EXAMPLES / "requeue_torchrun.sbatch"
        settings = {"NPROC_PER_NODE": "1", "HANG_MINUTES": "2"}
        self.id = cluster.submit("--nodes=2", script, *_JOB, "job", self.folder, STEP_SECONDS, more=settings)
        self._wait_until_it_saves_again([])

    def suffer(self, fault):
        """Returns what the supervisor has said, once a new start of the job has made a checkpoint."""
        before, savers = len(self._said()), self._notes("job.saves")
        fault(self)
        self._wait_until_it_saves_again(savers)
        return "\n".join(self._said()[before:])

    def finish(self):
        """Returns the seconds since the job was submitted."""
        (self.cluster.folder / "job.last").touch()
        assert self.cluster.ending(self.id) == "COMPLETED", self.cluster.output(self.id)[-5000:]
        return time.monotonic() - self.began

    def seconds_trained(self):
        """A step counts once however often it was taken, and at the median, since a fault may have held it up."""
        steps = self._notes("job.steps")
        return len({step for step, _ in steps}) * statistics.median(float(taken) for _, taken in steps)

    def assert_same_as_unbroken(self):
        """Returns the number of steps."""
        result = torch.load(self.cluster.folder / "job.pth")
        steps, _ = result["history"][-1]
        (self.cluster.folder / "unbroken.last").write_text(str(steps))
        assert self.cluster.start("unbroken", *_ON_THE_HEAD, *_JOB, "unbroken", "local/unbroken", 0).wait() == 0
        torch.testing.assert_close(result, torch.load(self.cluster.folder / "unbroken.pth"), rtol=0, atol=0)
        assert [step for step, _ in result["history"]] == list(range(1, steps + 1))
        return steps

    def time_limit(self):
        self._end_in(200)

    def time_limit_with_no_warning(self):
        self._end_in(1)

    def warning_before_the_run_opens(self):
        self._until_it_restarts(self.killed_rank)
        time.sleep(self.random.uniform(0, 2))
        self._until_it_is_requeued("scancel", "--batch", "--signal=USR1", self.id)

    def preemption(self):
        self._preempt("true")

    def killed_rank(self):
        self._signal("KILL", 0)

    def killed_torchrun(self):
        self._signal("KILL", 1)

    def frozen_rank(self):
        self._signal("STOP", 0)

    def cut_link(self):
        """It lasts until every rank has given up by itself."""
        ranks = [f"/proc/{int(self._notes(f'job.rank{rank}')[-1][0])}" for rank in range(2)]
        living = ("sh", "-c", 'for rank; do [ ! -e "$rank" ] || echo "$rank"; done', "sh", *ranks)
        with self.cluster.link_cut():
            self.cluster.wait_for(lambda: not self.cluster.run(*living), TIMEOUT.seconds + 60)

    def stale_writer(self):
        """While the job is preempted, a copy trains in its folder. That one must give way, and stay away."""
        saves, log, release = (self.cluster.folder / name for name in ("stale.saves", "stale.log", "release"))
        for path in (saves, log, release):
            path.unlink(missing_ok=True)
        self._preempt("until [ -e release ]; do sleep 0.1; done")
        self.cluster.wait_for(lambda: self.cluster.field(self.id, "State") == "PENDING")
        command = ("trainhooks", "launch", "--", *_ON_THE_HEAD, *_JOB, "stale", self.folder, STEP_SECONDS)
        stale = self.cluster.start("stale", *command)
        self.cluster.wait_for(saves.exists)
        release.touch()
        self.cluster.wait_for(lambda: stale.poll() is not None)
        assert stale.returncode == 1 and "taken over the run's folder, so this one is not" in log.read_text()

    def _notes(self, name):
        path = self.cluster.folder / name
        return [tuple(line.split()) for line in path.read_text().splitlines()] if path.exists() else []

    def _said(self):
        return [line.partition(_SAID)[2] for line in self.cluster.output(self.id).splitlines() if _SAID in line]

    def _wait_until_it_saves_again(self, earlier):
        def has_saved():
            state = self.cluster.field(self.id, "State")
            assert state not in ENDINGS, f"{state}\n{self.cluster.output(self.id)[-5000:]}"
            return set(self._notes("job.saves")) - set(earlier)

        self.cluster.wait_for(has_saved)

    def _until_it_restarts(self, action):
        before = len(self._said())
        action()
        self.cluster.wait_for(lambda: any("Restart" in line for line in self._said()[before:]))

    def _until_it_is_requeued(self, *command):
        before = self.cluster.field(self.id, "RestartCnt")
        self.cluster.run(*command)
        self.cluster.wait_for(lambda: self.cluster.field(self.id, "RestartCnt") != before)

    def _end_in(self, seconds):
        self._until_it_is_requeued("scontrol", "update", f"JobId={self.id}", f"EndTime=now+{seconds}")
        self.cluster.run("scontrol", "update", f"JobId={self.id}", "TimeLimit=04:00:00")

    def _preempt(self, work):
        urgent = ("--partition=urgent", "--exclusive", f"--nodelist={self.random.choice(HOSTS)}", "--output=/dev/null")
        self._until_it_is_requeued("sbatch", *urgent, "--wrap", work)

    def _signal(self, name, column):
        """Each rank has noted its own number and its torchrun's, as the cluster's processes see them."""
        pid = self._notes(f"job.rank{self.random.randrange(2)}")[-1][column]
        self.cluster.run("sh", "-c", f"kill -{name} {int(pid)}")


FAULTS = (
    Training.time_limit,
    Training.time_limit_with_no_warning,
    Training.warning_before_the_run_opens,
    Training.preemption,
    Training.killed_rank,
    Training.killed_torchrun,
    Training.frozen_rank,
    Training.cut_link,
    Training.stale_writer,
)
