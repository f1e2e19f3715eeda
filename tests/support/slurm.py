"""A private cluster of the real Slurm: a controller and two nodes, on loopback.

It has a MUNGE key of its own, so it takes nobody else's jobs. Each node claims four cores, 4,000
MiB and two GPUs, whatever the machine has. The partition `urgent` preempts jobs of `main`.
"""

import getpass
import os
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.stack import free_port
from tests.support.tools import require_tool
from tests.support.waiting import wait_for

NODES = ("n1", "n2")
_CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=500
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=15
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
_NODE = (
    "NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} "
    "CPUs=4 RealMemory=4000 Gres=gpu:2\n"
)


class Slurm:
    """Runs Slurm's commands in `shell`'s environment, which their jobs inherit."""

    def __init__(self, shell, folder):
        self.folder = folder
        self.environment = shell.environment | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "TMPDIR": str(folder),
        }

    def run(self, *command, status=0, env=None, **options):
        done = subprocess.run(
            list(map(str, command)),
            env=self.environment | (env or {}),
            cwd=self.folder,
            capture_output=True,
            text=True,
            check=False,
            **options,
        )
        assert status in (None, done.returncode), (done.returncode, done.stdout, done.stderr)
        return done

    def submit(self, script, *flags, **options):
        """Returns the job's id."""
        text = f"#!/bin/bash\n{script}\n"
        flags = ("--parsable", "--output=%j.out", "--open-mode=append", *flags)
        return self.run("sbatch", *flags, input=text, **options).stdout.strip()

    def output(self, job_id):
        file = self.folder / f"{job_id}.out"
        return file.read_text() if file.exists() else ""

    def wait_until_idle(self):
        wait_for(lambda: not self.run("squeue", "--noheader").stdout, seconds=120, pause=0.3)

    def cancel_all(self):
        self.run("scancel", f"--user={getpass.getuser()}")
        self.wait_until_idle()


@contextmanager
def private_slurm(shell, folder):
    for tool in ("munged", "slurmctld", "slurmd", "sbatch"):
        require_tool(tool)
    text = _CONFIGURATION.format(folder=folder, user=getpass.getuser(), port=free_port())
    text += "".join(_NODE.format(name=name, port=free_port()) for name in NODES)
    (folder / "slurm.conf").write_text(text)
    # Slurm wants a device for each GPU, and never opens it.
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(64))
    slurm = Slurm(shell, folder)
    with ExitStack() as cleanup:

        def start(*command):
            quiet = subprocess.DEVNULL
            daemon = subprocess.Popen(command, env=slurm.environment, stdout=quiet, stderr=quiet)
            cleanup.callback(daemon.wait)
            cleanup.callback(daemon.terminate)

        files = (f"--{each}-file={folder}/munge.{each}" for each in ("key", "pid", "seed", "log"))
        # Without --force it refuses a socket in a folder that only we can enter.
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
        wait_for((folder / "munge.sock").exists)
        start("slurmctld", "-D")
        for name in NODES:
            start("slurmd", "-D", "-N", name)
        idle = ("sinfo", "--noheader", "--partition=main", "--format=%D %t")
        wait_for(lambda: slurm.run(*idle, status=None).stdout.strip() == f"{len(NODES)} idle")
        cleanup.callback(slurm.cancel_all)
        yield slurm
