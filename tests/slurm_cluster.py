"""A real Slurm of our own, on loopback and without accounting. Its two nodes are this machine."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from harness import reserved_port, until

PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = ("slurmctld", "slurmd", "munged", "sbatch")
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=5
SlurmUser={user}
SlurmdUser={user}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0,bf_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
KillWait=20
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4 RealMemory=16000
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4 RealMemory=16000
PartitionName=main Nodes=one,two Default=YES PriorityTier=1
PartitionName=fragile Nodes=two PriorityTier=1 PreemptMode=CANCEL
PartitionName=urgent Nodes=one,two PriorityTier=2
"""


def missing():
    return [program for program in PROGRAMS if not shutil.which(program, path=PATH)]


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@contextlib.contextmanager
def running():
    """Sets SLURM_CONF, so that no command reaches any other cluster."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        host = socket.gethostname().partition(".")[0]
        ports = [stack.enter_context(reserved_port()) for _ in range(3)]
        text = CONFIG.format(host=host, ports=ports, folder=folder, user=getpass.getuser())
        (folder / "slurm.conf").write_text(text)
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
        stack.callback(os.environ.pop, "SLURM_CONF")

        def start(program, *arguments):
            log = stack.enter_context((folder / f"{program}.log").open("a"))
            command = [shutil.which(program, path=PATH), *arguments]
            process = subprocess.Popen(command, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.terminate)

        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists, 20)
        start("slurmctld", "-D", "-i")
        for node in ("one", "two"):
            start("slurmd", "-D", "-N", node)
        try:
            until(lambda: slurm("sinfo", "-h", "-p", "main", "-o", "%T") == "idle", 60)
        except AssertionError:
            raise AssertionError([log.read_text() for log in folder.glob("*.log")]) from None
        try:
            yield
        finally:
            cancel_all()


def cancel_all():
    slurm("scancel", f"--user={getpass.getuser()}")
    until(lambda: not slurm("squeue", "-h"), 60)
