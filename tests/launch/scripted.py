"""A job without torch, which reports as a run does. Each start does what the next of its arguments says."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from trainhooks.launch import reports
from trainhooks.launch.processes import identity


class Job:
    def __init__(self):
        self.inbox = os.environ[reports.VARIABLE]
        self.report = reports.Report(str(os.getpid()), os.getpid(), identity(os.getpid()), [], [], [])

    def tell(self, **changes):
        self.report = replace(self.report, **changes)
        reports.send(self.inbox, self.report)

    def open(self, *names):
        numbers = [signal.Signals[name] for name in names or ("SIGTERM", "SIGUSR1", "SIGINT")]
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        self.tell(signals=numbers)

    def again(self):
        self.report = reports.Report("next", os.getpid(), identity(os.getpid()), [], [], [])

    def resume(self, step):
        self.tell(resumed=[int(step), 0])

    def save(self, step):
        self.tell(saved=[int(step), 0])

    def end(self, ending, *cause):
        self.tell(ending=ending, cause=": ".join(cause) or "the script", is_open=False)

    def work(self, seconds):
        for _ in range(int(float(seconds) * 10)):
            os.utime(self.inbox)
            time.sleep(0.1)

    def listen(self):
        Path("ready").touch()
        with open("signals", "a") as file:
            print(signal.sigwait(self.report.signals).name, file=file)

    def ignore(self, name):
        signal.signal(signal.Signals[name], signal.SIG_IGN)

    def wait(self, name="never"):
        Path("ready").touch()
        while not Path(name).exists():
            time.sleep(0.02)

    def sleep(self, seconds):
        time.sleep(float(seconds))

    def orphan(self):
        Path("orphan").write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))

    def kill(self):
        signal.raise_signal(signal.SIGKILL)

    def exit(self, status):
        sys.exit(int(status))


if __name__ == "__main__":
    with open("starts", "a") as starts:
        number = starts.tell()
        starts.write(".")
    job, plans = Job(), sys.argv[1:]
    for action in plans[min(number, len(plans) - 1)].split():
        name, *arguments = action.split(":")
        getattr(job, name)(*arguments)
