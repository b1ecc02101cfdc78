"""A real one-node Slurm on the loopback interface, with its own munge key and state."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.layouts import free_port
from tests.support.runs import wait_for

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
# A requeued job waits for its credential to expire.
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=test Nodes=ALL Default=YES State=UP GraceTime=120
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
"""


def call(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    assert found, f"{name} is missing: apt-get install slurmctld slurmd slurm-client munge"
    return found


@contextmanager
def cluster(monkeypatch):
    with ExitStack() as stack:
        # Not pytest's folder: a socket's path must be short, and open to every user.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home.chmod(0o755)
        host, ports = socket.gethostname().partition(".")[0], [free_port(), free_port()]
        settings = CONFIG.format(host=host, ports=ports, user=getpass.getuser(), home=home)
        (home / "slurm.conf").write_text(settings)
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))

        def start(name, *arguments):
            log = stack.enter_context((home / f"{name}.log").open("w"))
            daemon = subprocess.Popen([program(name), *arguments], stdout=log, stderr=log)
            stack.callback(daemon.wait, 30)
            stack.callback(daemon.terminate)

        call(program("mungekey"), "--create", f"--keyfile={home}/munge.key")
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        wait_for((home / "munge.socket").exists, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_for(lambda: call("sinfo", "--noheader", "--format=%T") == "idle", 60)
        try:
            yield
        finally:
            call("scancel", "--partition=test")
            wait_for(lambda: not call("squeue", "--noheader"), 60)
