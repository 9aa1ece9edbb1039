"""A real SLURM with two hosts, each in network, host-name and mount namespaces of its own.

A third network namespace, the head, has the switch, the controller and the object store. Nothing is changed outside
these. All processes are in one PID namespace, whose first process reads a pipe from ours: however we end, it ends,
and the kernel takes the rest with it.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "slurm"
ADDRESSES = {"head": "10.77.0.1", "one": "10.77.0.11", "two": "10.77.0.12"}
HOSTS = ("one", "two")
ENDINGS = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "PREEMPTED", "NODE_FAIL")
PATH = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"))

_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "nft", "unshare", "nsenter")
_NAMESPACES = ("--net", "--uts", "--mount")
# With SIGCHLD ignored, the kernel reaps the orphans that come to this process.
_HOLDER = ("bash", "-c", "trap '' CHLD; echo; exec cat")
_CONFIG = """\
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/local/state
SlurmdSpoolDir={folder}/local/spool
SlurmctldPidFile={folder}/local/slurmctld.pid
SlurmdPidFile={folder}/local/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=15
ReturnToService=2
NodeName=one,two CPUs=8
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def obstacle():
    """Why no cluster can be started here, or None."""
    if missing := [name for name in _PROGRAMS if shutil.which(name, path=PATH) is None]:
        return f"{', '.join(missing)} not found (Debian: slurmctld slurmd slurm-client munge iproute2 nftables)"
    if os.geteuid() != 0:
        return "SLURM's daemons and the namespaces need root"
    trial = "ip link add eth0 type bridge && ip link add eth1 type veth peer name eth2 && nft add table inet trial"
    command = ["unshare", *_NAMESPACES, "--pid", "--fork", "--mount-proc", "sh", "-c", trial]
    tried = subprocess.run(command, env={"PATH": PATH}, capture_output=True, text=True)
    return f"no namespaces with a network of their own: {tried.stderr.strip()}" if tried.returncode else None


class Cluster:
    """``folder`` is shared by the hosts. Each has a temporary folder that the others cannot see."""

    def __init__(self):
        self._stack = contextlib.ExitStack()
        self._holders = {}
        self._started = []

    def __enter__(self):
        with self._stack as stack:
            # Not pytest's, whose name may be too long for a socket.
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cluster-")))
            self.environment = {
                "PATH": PATH,
                "PYTHONPATH": str(ROOT),
                "HOME": str(self.folder),
                "TMPDIR": str(self.folder / "local"),
                "SLURM_CONF": str(self.folder / "slurm.conf"),
                "OMP_NUM_THREADS": "1",
            }
            stack.callback(self._end)
            self._make_hosts()
            self._start_slurm()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def on(self, host, *command):
        """The command line that runs ``command`` on a host."""
        inside = ["nsenter", f"--target={self._holders[host]}", *_NAMESPACES, "--pid"]
        return [*inside, "env", f"--chdir={self.folder}", *map(str, command)]

    def run(self, *command, host="head", more=None):
        environment = self.environment | (more or {})
        done = subprocess.run(self.on(host, *command), env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout.strip()

    def start(self, name, *command, host="head", more=None):
        """Leave a command running, with its output in ``name``.log."""
        with open(self.folder / f"{name}.log", "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._started.append(
                subprocess.Popen(self.on(host, *command), env=self.environment | (more or {}), **streams)
            )
        return self._started[-1]

    def submit(self, *arguments, more=None):
        return self.run("sbatch", "--parsable", *arguments, more=more)

    def field(self, job, name):
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:40")

    def output(self, job):
        path = self.folder / f"slurm-{job}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def wait_for(self, condition, seconds=240):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            if time.monotonic() > deadline:
                logs = sorted([*self.folder.glob("*.log"), *self.folder.glob("*.out")])
                tails = (f"--- {path.name}\n{path.read_text(errors='replace')[-2500:]}" for path in logs)
                raise TimeoutError("\n".join([f"Waited for {seconds} s.", *tails]))
            time.sleep(0.2)
        return found

    def ending(self, job):
        """Wait until the job has left the queue, and return its state."""
        return self.wait_for(lambda: (state := self.field(job, "State")) in ENDINGS and state)

    @contextlib.contextmanager
    def link_cut(self):
        """Packets between the two hosts vanish. Both still reach the head."""
        rules = (
            "add table inet cut; "
            "add chain inet cut in { type filter hook input priority 0; }; "
            f"add rule inet cut in ip saddr {ADDRESSES['one']} drop; "
            "add chain inet cut out { type filter hook postrouting priority 0; }; "
            f"add rule inet cut out ip daddr {ADDRESSES['one']} drop"
        )
        self.run("nft", rules, host="two")
        try:
            yield
        finally:
            self.run("nft", "delete table inet cut", host="two")

    def _hold(self, host, command):
        holder = subprocess.Popen(command, env=self.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._started.append(holder)
        assert holder.stdout.readline(), f"The namespaces of {host} could not be made."
        (inner,) = psutil.Process(holder.pid).children()
        self._holders[host] = inner.pid

    def _make_hosts(self):
        (self.folder / "local").mkdir()
        names = "".join(f"{address} {host}\n" for host, address in ADDRESSES.items())
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        self._hold("head", ["unshare", *_NAMESPACES, "--pid", "--fork", "--kill-child", "--mount-proc", *_HOLDER])
        self.run("mount", "--bind", "hosts", "/etc/hosts")
        self.run("ip", "link", "add", "eth0", "type", "bridge")
        for host in HOSTS:
            self._hold(host, self.on("head", "unshare", *_NAMESPACES, *_HOLDER))
            # Process 1 is the head's.
            self.run("ip", "link", "add", "eth0", "type", "veth", "peer", "name", host, "netns", "1", host=host)
            self.run("ip", "link", "set", host, "master", "eth0", "up")
        for host, address in ADDRESSES.items():
            network = f"ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up"
            self.run("sh", "-ec", f"hostname {host}; mount -t tmpfs local local; {network}", host=host)

    def _start_slurm(self):
        (self.folder / "slurm.conf").write_text(_CONFIG.format(folder=self.folder))
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (self.folder / "munge.key").touch(0o600)
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        files = {"key-file": "munge.key", "socket": "munge.socket", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        paths = [f"--{option}={self.folder / name}" for option, name in files.items()]
        self.start("munged", "munged", "--foreground", "--force", *paths)
        self.wait_for((self.folder / "munge.socket").exists)
        self.start("slurmctld", "slurmctld", "-D", "-i")
        for host in HOSTS:
            self.start(f"slurmd-{host}", "slurmd", "-D", host=host)
        self.wait_for(lambda: set(self.run("sinfo", "--noheader", "--Node", "--format=%T").split()) == {"idle"}, 60)

    def _end(self):
        for process in self._started:
            if process.stdin is not None:
                process.stdin.close()
                process.stdout.close()
        for process in reversed(self._started):
            process.wait()
