"""A real Slurm cluster on this host's loopback: two nodes, each with two files for its GPUs."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from sft_core.host.processes import free_port, guarded
from tests.support.commands import wait_for

_PATH = f"{os.environ['PATH']}:/usr/sbin"
needs_slurm = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("slurmctld", path=_PATH),
    reason="needs Slurm, and root for its daemons",
)

_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
KillWait=5
MailProg=/bin/true
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 Gres=gpu:2
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


@contextmanager
def cluster():
    """Yields the variables that its commands need."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))  # A socket's path must be short.
        host, ports = socket.gethostname().split(".")[0], [free_port() for _ in range(3)]
        (folder / "slurm.conf").write_text(_CONFIG.format(host=host, ports=ports, folder=folder))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero\n")
        (folder / "key").write_bytes(os.urandom(64))
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}

        def start(*command):
            daemon = guarded(
                list(command), variables | {"PATH": _PATH}, folder / "log", adopts=True
            )
            stack.enter_context(daemon)

        def states():
            command = ["sinfo", "--noheader", "--Node", "--format=%t"]
            return subprocess.run(command, env=os.environ | variables, capture_output=True).stdout

        files = (f"--{name}-file={folder / name}" for name in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        wait_for((folder / "munge").exists, 30)
        start("slurmctld", "-D")
        for node in ("one", "two"):
            start("slurmd", "-D", "-N", node)
        wait_for(lambda: states().split() == [b"idle", b"idle"], 60)
        yield variables
