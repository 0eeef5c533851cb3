"""Calls a function in a subprocess, under the kernel's limits on time and memory.

Neither Jinja's sandbox nor JMESPath bounds those: `9 ** 9 ** 9` and `[@, @][]` are valid programs.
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

Result = TypeVar("Result")


class Limits(NamedTuple):
    seconds: int
    """Of processor time."""
    megabytes: int

    def __str__(self) -> str:
        return f"{self.seconds:,} seconds and {self.megabytes:,} MB"


FOR_A_ROW = Limits(seconds=2, megabytes=512)


class OverLimit(Exception):
    """The call needs more time or memory than it may have."""


class Failed(Exception):
    """The call raised an exception, whose text this is."""


def sandboxed(limits: Limits, function: Callable[..., Result], *arguments: Any) -> Result:
    """The function and its arguments go to the subprocess by pickle, and so does the result."""
    outcome, value = _SANDBOX.ask((limits, function, arguments))
    if outcome == "over":
        raise OverLimit
    if outcome == "failed":
        raise Failed(value)
    return value


class _Sandbox:
    """The subprocess. It exits when its stdin closes, and so with this process."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def ask(self, request: object) -> tuple[str, Any]:
        with self._lock:
            self._process = process = self._process or subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            assert process.stdin and process.stdout
            reply = None
            try:
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                with suppress(EOFError, pickle.UnpicklingError):
                    reply = pickle.load(process.stdout)
            finally:
                if not reply:
                    self._stop()
            return reply or ("over", None)

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


_SANDBOX = _Sandbox()


def serve() -> None:
    usual = resource.getrlimit(resource.RLIMIT_AS)
    while True:
        limits, function, arguments = pickle.load(sys.stdin.buffer)
        with suppress(ValueError):  # The user's own limit is lower.
            resource.setrlimit(resource.RLIMIT_AS, (limits.megabytes << 20, usual[1]))
        # The timer counts CPU time, and kills this process even inside one long multiplication.
        signal.setitimer(signal.ITIMER_PROF, limits.seconds)
        try:
            reply = pickle.dumps(("done", function(*arguments)))
        except (MemoryError, RecursionError, OverLimit):
            return
        except Exception as error:
            reply = pickle.dumps(("failed", str(error)))
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, usual)
        sys.stdout.buffer.write(reply)
        sys.stdout.buffer.flush()
