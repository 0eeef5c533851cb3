"""Calls a function in a subprocess, under the kernel's limits on time and memory.

Neither Jinja's sandbox nor JMESPath bounds those: `9 ** 9 ** 9` and `[@, @][]` are valid programs.
The child imports this module and the function's, so both must import nothing heavy.
"""

import atexit
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from sft_core.base.errors import Transient

Result = TypeVar("Result")


class SandboxLimits(NamedTuple):
    seconds: int
    """Of processor time."""
    megabytes: int

    def __str__(self) -> str:
        return f"{self.seconds:,} seconds and {self.megabytes:,} MB"


FOR_A_ROW = SandboxLimits(seconds=2, megabytes=512)


class OverLimit(Exception):
    """The call needs more time or memory than it may have."""


class Failed(Exception):
    """The call raised an exception, whose text this is."""


class Sandbox:
    """One subprocess, started on the first call. It exits when its stdin closes."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def call(
        self, limits: SandboxLimits, function: Callable[..., Result], *arguments: Any
    ) -> Result:
        """The function and its arguments go to the subprocess by pickle, and so does the result."""
        with self._lock:
            try:
                is_done, value = self._ask((limits, function, arguments))
            except BaseException:
                self.stop()
                raise
        if not is_done:
            raise Failed(value)
        return value

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()

    def _ask(self, request: object) -> tuple[bool, Any]:
        self._process = process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):  # It has died.
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        if -process.wait() in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
            raise Transient("A subprocess was killed from outside.")  # It says nothing of the call.
        raise OverLimit


_SHARED = Sandbox()
atexit.register(_SHARED.stop)
sandboxed = _SHARED.call


def serve() -> None:
    usual = resource.getrlimit(resource.RLIMIT_AS)
    while True:
        limits, function, arguments = pickle.load(sys.stdin.buffer)
        with suppress(ValueError):  # The user's own limit is lower.
            resource.setrlimit(resource.RLIMIT_AS, (limits.megabytes << 20, usual[1]))
        # The timer counts CPU time, and kills this process even inside one long multiplication.
        signal.setitimer(signal.ITIMER_PROF, limits.seconds)
        try:
            reply = pickle.dumps((True, function(*arguments)))
        except (MemoryError, RecursionError, OverLimit):
            return
        except Exception as error:
            reply = pickle.dumps((False, str(error)))
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, usual)
        sys.stdout.buffer.write(reply)
        sys.stdout.buffer.flush()
