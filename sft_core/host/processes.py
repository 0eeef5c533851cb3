"""Child processes that cannot outlive their parent, on this host or another.

`python -m sft_core.host.processes -m MODULE ...` is `python -m MODULE ...`, with quicker imports.
"""

import atexit
import gc
import os
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Literal, NamedTuple

from sft_core.host import guard, slurm

_PYTHON = {"PYTHONUNBUFFERED": "1", "PYTHONSAFEPATH": "1"}
_SSH_OPTIONS = ("-T", "-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=20")
_SILENCE_SECONDS = 120
# What goes to another host stands in a command line, so it must hold no secret.
_FORWARDED = ("NCCL_", "GLOO_", "TORCH_", "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_HOME", "HF_HOME")


class Remote(NamedTuple):
    """A host, and how a process is started there."""

    name: str
    by: Literal["ssh", "srun"]


@contextmanager
def guarded(
    command: list[str],
    environment: Mapping[str, str],
    log_file: Path | None = None,
    grace_seconds: float = 0,
    host: Remote | None = None,
    pass_fds: Sequence[int] = (),
    adopts: bool = False,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run the command under `guard.py`, in the log's folder, and kill it when the block ends.
    With `adopts`, even those of its descendants that leave its process group are killed."""
    silence = _SILENCE_SECONDS if host else 0
    options = str(grace_seconds), str(silence), str(int(adopts))
    command = [sys.executable, "-IS", guard.__file__, *options, *command]
    folder = log_file.parent if log_file else Path.cwd()
    if host and host.by == "srun":
        command = slurm.on_node(host.name, command, folder)
    elif host:
        command = _over_ssh(host.name, command, {**environment, **_PYTHON}, folder)
    with log_file.open("ab") if log_file else nullcontext() as log:
        process = subprocess.Popen(
            command,
            env={**os.environ, **_PYTHON, **environment},
            cwd=folder,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
            pass_fds=pass_fds,
        )
    assert process.stdin
    if host:
        threading.Thread(target=_send_keepalives, args=[process.stdin], daemon=True).start()
    with unless_forked(lambda: _stop(process, grace_seconds)):
        yield process


@contextmanager
def unless_forked(clean_up: Callable[[], object]) -> Iterator[None]:
    """Clean up after the block. A fork of this process, such as a data loader's, does not."""
    owner = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == owner:
            clean_up()


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A `TemporaryDirectory` would be deleted by the first fork to exit."""
    folder = Path(tempfile.mkdtemp(prefix="sft-scratch-", dir=parent))
    with unless_forked(lambda: shutil.rmtree(folder, ignore_errors=True)):
        yield folder


def die_with(parent: int) -> None:
    """Make this process exit when its parent does. For a library's pool, which has no guard."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def python_command(*arguments: str) -> list[str]:
    """For a new Python process of ours. The arguments start with `-m` or `-c`."""
    return [sys.executable, "-m", "sft_core.host.processes", *arguments]


def run_as_python(option: str, program: str, *arguments: str) -> None:
    """`option` is `-m` or `-c`."""
    sys.argv = [option, *arguments]
    if option == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})


def collect_garbage_rarely() -> None:
    """For a process of our own. At Python's default, a third of the time that it takes to import
    Prefect or transformers goes to looking for cycles among objects that are all in use."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # And it would look once more at the end.


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Both ends block, even if the user's program has set a default timeout."""
    first, second = socket.socketpair()
    first.setblocking(True)
    second.setblocking(True)
    return first, second


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def last_lines(log_file: Path, count: int = 12) -> str:
    return "\n".join(log_file.read_text(errors="replace").splitlines()[-count:])


def _stop(process: subprocess.Popen[bytes], grace_seconds: float) -> None:
    assert process.stdin
    process.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(grace_seconds + 5)
    with suppress(ProcessLookupError):  # Something is left only if the guard itself was hit.
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _over_ssh(
    host: str, command: list[str], environment: Mapping[str, str], folder: Path
) -> list[str]:
    inherited = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    variables = [f"{name}={value}" for name, value in {**inherited, **environment}.items()]
    remote = shlex.join(["exec", "env", f"--chdir={folder}", *variables, *command])
    return [*shlex.split(os.environ.get("SFT_SSH", "ssh")), *_SSH_OPTIONS, host, remote]


def _send_keepalives(pipe: IO[bytes]) -> None:
    with suppress(OSError, ValueError):
        while pipe.write(b"."):
            time.sleep(_SILENCE_SECONDS / 10)


if __name__ == "__main__":
    collect_garbage_rarely()
    run_as_python(*sys.argv[1:])
