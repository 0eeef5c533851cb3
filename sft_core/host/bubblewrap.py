"""Runs Python that nobody has read, in a sandbox made by bubblewrap.

It has namespaces of its own, so no network and no other process. It sees the system's programs and
libraries, this Python and its packages, all read-only, and an empty /tmp in memory. It gets none of
our environment. When its first process ends, the kernel ends the others.
"""

import json
import math
import os
import shutil
import site
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from random import SystemRandom
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import psutil

from sft_core.base.errors import BadInput, Transient

PROCESSES = 32
"""The most at once, threads included."""
FILE_MEGABYTES, FOLDER_MEGABYTES = 16, 64
"""Of its output or any one file, and of all its files."""
PATIENCE = 3
"""It may take this many times its processor time by the clock, as the host may be busy."""

_SYSTEM = (
    "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo",
    "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives",
)  # fmt: skip
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # Or each thread would reserve 64 MB of the limit.
}
# The kernel does not limit root's processes, even in a user namespace. So under root, the code runs
# as a user of its own, from the range that systemd keeps for passing ones.
_PASSING_USERS = range(61184, 65520)
_SECONDS_BETWEEN_LOOKS = 0.2
_SHOWN_BYTES = 2000
# The code runs in its child. It ends when that does, with 1 if that was killed.
_FIRST_PROCESS = """
import json, os, resource, signal, sys
user, limits, packages, program = json.loads(sys.argv.pop(1))
if child := os.fork():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The code can then send it no signal.
    while (ended := os.wait())[0] != child:
        pass
    os._exit(os.WIFSIGNALED(ended[1]))
with open("/proc/self/oom_score_adj", "w") as score:
    score.write("1000")
if user:
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
for name, limit in limits.items():
    kind = getattr(resource, f"RLIMIT_{name}")
    limit = min(each for each in (limit, resource.getrlimit(kind)[1]) if each >= 0)
    resource.setrlimit(kind, (limit, limit))
sys.path += packages
exec(program, {"__name__": "__main__"})
"""


class Ending(NamedTuple):
    report: bytes
    """What the program wrote to the descriptor that is its first argument."""
    output: str
    """The end of what it printed."""
    exceeded: str | None
    """The limit that ended it, if that is known."""


def packages() -> list[str]:
    """The folders of this environment's packages, which the code may import."""
    return [each for each in site.getsitepackages() if Path(each).is_dir()]


def run_sandboxed(program: str, given: bytes, seconds: float, megabytes: int) -> Ending:
    """`program` is ours. It must read all that it is `given`, on its standard input, at once."""
    limits = {"CPU": math.ceil(seconds), "AS": megabytes << 20, "FSIZE": FILE_MEGABYTES << 20}
    limits |= {"NPROC": PROCESSES, "NOFILE": 256, "CORE": 0}
    user = 0 if os.geteuid() else SystemRandom().choice(_PASSING_USERS)
    setup = json.dumps([user, limits, packages(), program])
    with TemporaryFile() as output, TemporaryFile() as report:
        python = [_python(), "-sSPB", "-c", _FIRST_PROCESS, setup, str(report.fileno())]
        process = subprocess.Popen(
            [*_command(as_root=bool(user)), *python],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={},
            pass_fds=[report.fileno()],
            start_new_session=True,
        )
        try:
            exceeded = _supervise(process, given, seconds, megabytes)
        finally:
            _stop(process)
        if os.fstat(output.fileno()).st_size >= FILE_MEGABYTES << 20:
            exceeded = f"{FILE_MEGABYTES} MB of output"
        return Ending(_tail(report), _tail(output).decode(errors="replace"), exceeded)


def _supervise(
    process: subprocess.Popen[bytes], given: bytes, seconds: float, megabytes: int
) -> str | None:
    """Wait until it ends, or has gone over a limit, which is returned in words."""
    started, time_limit = time.monotonic(), f"{seconds:g} seconds"
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(given)
    while True:
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(_SECONDS_BETWEEN_LOOKS)
            break
        if time.monotonic() - started > PATIENCE * seconds + 1:
            return time_limit
        if _memory_under(process.pid) > megabytes << 20:  # The kernel's limit is on each alone.
            return f"{megabytes:,} MB"
    if status < 0 or status > 128:  # That says nothing of the code.
        raise Transient("The sandbox was killed from outside.")
    return time_limit if status and time.monotonic() - started > seconds else None


def _stop(process: subprocess.Popen[bytes]) -> None:
    """bubblewrap outlasts the first process, which outlasts all the others."""
    if process.poll() is None:
        with suppress(psutil.Error, subprocess.TimeoutExpired):
            for first in psutil.Process(process.pid).children():
                first.kill()
            process.wait(10)
        process.kill()
        process.wait()


def _command(as_root: bool) -> list[str]:
    if not (bwrap := shutil.which("bwrap")):
        raise BadInput(
            "The grader `tests` runs code that a model wrote, and does that only in a sandbox. "
            "Install bubblewrap: apt install bubblewrap"
        )
    command = [bwrap, "--die-with-parent", "--new-session", "--as-pid-1", "--cap-drop", "ALL"]
    command += [f"--unshare-{each}" for each in ("ipc", "pid", "net", "uts", "cgroup-try")]
    if as_root:
        command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        command += ["--unshare-user", "--disable-userns"]
    command += ["--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    for folder in ("/tmp", "/dev/shm"):
        command += ["--perms", "1777", "--size", str(FOLDER_MEGABYTES << 20), "--tmpfs", folder]
    for path in (*_SYSTEM, _python(), str(Path(sys.base_prefix, "lib").resolve()), *packages()):
        command += ["--dir", str(Path(path).parent), "--ro-bind-try", path, path]
    for name, value in _ENVIRONMENT.items():
        command += ["--setenv", name, value]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]


def _python() -> str:
    return str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())


def _memory_under(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        for each in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                memory = each.memory_info()
                total += memory.rss - memory.shared
    return total


def _tail(file: IO[bytes]) -> bytes:
    file.seek(max(0, os.fstat(file.fileno()).st_size - _SHOWN_BYTES))
    return file.read(_SHOWN_BYTES)
