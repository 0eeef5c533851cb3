"""Running `python ...` in a fork of this process, which keeps all that this one has imported."""

import atexit
import ctypes
import os
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from typing import NoReturn

from setproctitle import setproctitle

MARK = "SFT_FORKED"
"""The environment variable that tells a process that it is a fork, and may itself be forked."""

_CUDA_ERROR_NOT_INITIALIZED = 3


class Fork:
    """Stands in for `subprocess.Popen([python, "-m", module, ...])`, or one with `-c`."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self.returncode: int | None = None
        self.pid = os.fork()
        if not self.pid:
            _become([each for each in command[1:] if each != "-u"], env)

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


def has_started_cuda() -> bool:
    """If it has, no fork of this process can use a GPU. The driver is asked, since torch knows
    only of its own calls, and any library may have made one."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED


def _become(arguments: list[str], environment: Mapping[str, str]) -> NoReturn:
    """Do what a new interpreter would, except for taking every module apart at the end, which
    for torch and transformers takes over a second."""
    status = 1
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.environ.update({**environment, MARK: "1"})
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


def run_as_python(option: str, program: str, *arguments: str) -> None:
    """`option` is `-m` or `-c`."""
    sys.argv = [option, *arguments]
    if option == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})
