"""A process that imports the model libraries once, so that the workers and replicas of a run or
a command need not.

    run ── fork server ── guard ── worker
                       └─ guard ── DeepSpeed's launcher ── ranks

Importing takes a worker about ten seconds, and a fork of this process none. The server loads no
model and never touches a GPU. Each worker is still a process of its own, under a guard of its own,
so it can die alone and takes its memory with it. If the server is gone, workers start afresh.
"""

import atexit
import ctypes
import fcntl
import gc
import json
import logging
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn, Protocol

from setproctitle import setproctitle

from sft_core.host import guard
from sft_core.host.processes import (
    Remote,
    guarded,
    python_command,
    run_as_python,
    scratch_folder,
    socket_pair,
    unless_forked,
)

log = logging.getLogger(__name__)

FORKED_VARIABLE = "SFT_FORKED"
"""The environment variable that tells a process that it is a fork, and may itself be forked."""

_CUDA_ERROR_NOT_INITIALIZED = 3
_IMPORT_SECONDS = 15 * 60
_MOST_DESCRIPTORS = 8
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # A pool of OpenMP threads would hang in a fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking whether there is a GPU then starts no CUDA.
    "SPT_NOENV": "1",  # Or a process's new name would overwrite /proc/PID/environ.
}

_current: ContextVar["ForkServer | None"] = ContextVar("fork_server", default=None)


class Process(Protocol):
    pid: int

    def poll(self) -> int | None: ...


class ForkServer(ExitStack):
    """The parent's side. The process starts when first needed, and ends when this is closed."""

    def __init__(self, modules: Sequence[str], environment: Mapping[str, str]) -> None:
        """`environment` has the variables that those modules read as they are imported."""
        super().__init__()
        self._modules, self._environment = modules, {**environment, **_ENVIRONMENT}
        self._requests: socket.socket | None = None
        self._starting = threading.Lock()

    @classmethod
    def borrowed(cls, descriptor: int) -> "ForkServer":
        """A parent process's server, by the socket that its `start` returned."""
        server = cls((), {})
        server._requests = server.enter_context(socket.socket(fileno=descriptor))
        return server

    @property
    def is_started(self) -> bool:
        return self._requests is not None

    def start(self) -> socket.socket:
        """Begin the imports, without waiting for them."""
        with self._starting:
            if self._requests is None:
                self._requests, theirs = socket_pair()
                self.enter_context(self._requests)
                log_file = self.enter_context(scratch_folder()) / "fork-server.log"
                with theirs:
                    command = [sys.executable, "-m", __name__, str(theirs.fileno()), *self._modules]
                    passed = [theirs.fileno()]
                    self.enter_context(
                        guarded(command, self._environment, log_file, pass_fds=passed)
                    )
            return self._requests

    def fork(
        self,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        log_file: Path,
        pass_fds: Sequence[int],
    ) -> "_Guard | None":
        """None if the server has died, or has refused to serve."""
        threads = os.environ.get("OMP_NUM_THREADS") or str(os.cpu_count())
        request = {
            "command": [sys.executable, *arguments],
            "environment": {**os.environ, "OMP_NUM_THREADS": threads, **environment},
            "folder": str(log_file.parent.absolute()),
            "numbers": [0, 1, 2, *pass_fds],
        }
        with ExitStack() as unless_started, suppress(OSError, ValueError):
            lifeline, theirs = socket_pair()
            unless_started.enter_context(lifeline).settimeout(_IMPORT_SECONDS)
            with theirs, log_file.open("ab") as output:
                files = [theirs.fileno(), output.fileno(), output.fileno(), *pass_fds]
                socket.send_fds(self.start(), [b"."], files)
            lifeline.sendall(json.dumps(request).encode() + b"\n")
            started = _Guard(int(lifeline.recv(32)), lifeline)
            unless_started.pop_all()
            return started
        log.info("The fork server has ended, so a worker imports its libraries itself.")
        return None


class _Guard:
    """A guard that the server has forked. Its standard input is a socket, which tells each side
    when the other has ended."""

    def __init__(self, pid: int, lifeline: socket.socket) -> None:
        self.pid, self._lifeline = pid, lifeline

    def poll(self, seconds: float = 0) -> int | None:
        watched = select.poll()
        watched.register(self._lifeline, select.POLLIN)
        return -signal.SIGKILL if watched.poll(1000 * seconds) else None  # It kills itself.

    def stop(self) -> None:
        with self._lifeline:
            self._lifeline.shutdown(socket.SHUT_WR)
            self.poll(5)
            with suppress(ProcessLookupError):  # Something is left only if the guard was hit.
                os.killpg(self.pid, signal.SIGKILL)
            self.poll(_IMPORT_SECONDS)


@contextmanager
def forking_from(server: ForkServer) -> Iterator[ForkServer]:
    """Within the block, workers on this host are forks. An enclosing block's server is kept."""
    if enclosing := _current.get():
        yield enclosing
        return
    token = _current.set(server)
    try:
        with server:
            yield server
    finally:
        _current.reset(token)


def is_forking() -> bool:
    """Whether a fork server has been started, so that a new process costs next to nothing."""
    server = _current.get()
    return server is not None and server.is_started


@contextmanager
def guarded_python(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    log_file: Path,
    host: Remote | None = None,
    pass_fds: Sequence[int] = (),
) -> Iterator[Process]:
    """Like `guarded`, for Python with these arguments. It is a fork where it can be."""
    server = None if host else _current.get()
    if server and (forked := server.fork(arguments, environment, log_file, pass_fds)):
        with unless_forked(forked.stop):
            yield forked
    else:
        command = python_command(*arguments)
        with guarded(command, environment, log_file, host=host, pass_fds=pass_fds) as process:
            yield process


def _serve(requests: socket.socket, modules: list[str]) -> None:
    gc.disable()  # A third of the time of these imports would go to looking for garbage.
    for module in modules:
        import_module(module)
    gc.freeze()  # So no fork scans them, which would copy their pages.
    gc.enable()
    if _has_started_cuda():
        return
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # No guard is left as a zombie.
    while files := socket.recv_fds(requests, 1, _MOST_DESCRIPTORS)[1]:
        if not os.fork():
            try:
                requests.close()
                _become_guard(files)
            finally:
                os._exit(1)
        for each in files:
            os.close(each)


def _has_started_cuda() -> bool:
    """If it has, no fork of this process can use a GPU. The driver is asked, since torch knows
    only of its own calls, and any library may have made one."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED


def _become_guard(files: list[int]) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open(files[0], "rb", closefd=False) as lifeline:
        request: dict[str, Any] = json.loads(lifeline.readline())
    _renumber(files, request["numbers"])
    os.chdir(request["folder"])
    setproctitle(" ".join(["guard.py", *request["command"][1:]]))
    os.write(0, str(os.getpid()).encode())
    guard.watch(Fork(request["command"], request["environment"]))


def _renumber(files: list[int], numbers: list[int]) -> None:
    """Give open files the numbers that they had in the run. They may have one another's."""
    spares = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in files]
    for each in files:
        os.close(each)
    for spare, number in zip(spares, numbers, strict=True):
        os.dup2(spare, number)
        os.close(spare)


class Fork:
    """Stands in for `subprocess.Popen([python, "-m", module, ...])`, or one with `-c`. The
    program runs in a fork of this process, and so keeps all that this one has imported."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self.returncode: int | None = None
        self.pid = os.fork()
        if not self.pid:
            _become_python([each for each in command[1:] if each != "-u"], env)

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int | None:
        return self._reap(0)

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def _reap(self, options: int) -> int | None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, options)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode


def _become_python(arguments: list[str], environment: Mapping[str, str]) -> NoReturn:
    """Do what a new interpreter would, except for taking every module apart at the end, which
    for torch and transformers takes over a second."""
    status = 1
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.environ.update({**environment, FORKED_VARIABLE: "1"})
        sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        setproctitle(" ".join(["python", *arguments]))
        if torch := sys.modules.get("torch"):  # It read the variable when it was imported.
            torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))
        run_as_python(*arguments)
        status = 0
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            threading._shutdown()  # type: ignore[attr-defined]
            atexit._run_exitfuncs()  # Trackers send their last figures here.
            sys.stdout.flush()
        finally:
            os._exit(status)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
