"""`Child`: a Python process whose functions this one calls, over a socket.

Whatever a function imports or sets stays out of the caller's process, and is still there for the
next call. A call needs no files and no polling, so it may be as short as one batch of a server.
"""

import logging
import os
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from sft_core.base.errors import Failure, Transient, explained
from sft_core.base.private_urls import known_originals
from sft_core.host.fork_server import guarded_python
from sft_core.host.processes import last_lines, scratch_folder, socket_pair
from sft_core.host.watchdog import (
    HEARTBEAT_VARIABLE,
    LOADING_MINUTES,
    StallTimer,
    heartbeat_while_files_move,
)
from sft_core.host.workers import ENVIRONMENT, as_failure, job_failure, stall_failure

log = logging.getLogger(__name__)

# The caller may be one rank of a training. With these, transformers would take the child for one.
_OF_A_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ACCELERATE_", "FSDP_")
_SECONDS_BETWEEN_LOOKS = 0.25
# A large call does not fit in the socket, so a child that has hung would block its sender for good.
_SEND_TIMEOUT = struct.pack("ll", 60 * LOADING_MINUTES, 0)

_parent: Connection | None = None


class ChildDied(Transient):
    """The process has crashed, been killed, or stalled."""


class Child(ExitStack):
    """For one thread at a time, though any may close it. Closing it kills the process."""

    def __init__(
        self,
        environment: dict[str, str] | None = None,
        prefix: str = "",
        pass_fds: Sequence[int] = (),
        name: str = "child",
    ) -> None:
        """What the child logs is logged here, after `prefix`. `ps` shows its `name`."""
        super().__init__()
        self._prefix = prefix
        self.answers: Callable[[Any], Any] | None = None
        """Is called, while a result is awaited, with what the child gives to `ask_parent`."""
        folder = self.enter_context(scratch_folder())
        self._log, self._heartbeat = folder / "child.log", folder / "beat"
        ours, theirs = socket_pair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
        self._connection = self.enter_context(Connection(ours.detach()))
        variables = ENVIRONMENT | {HEARTBEAT_VARIABLE: str(self._heartbeat)} | (environment or {})
        with theirs:
            arguments = ["-c", f"from {__name__} import serve; serve({theirs.fileno()})", name]
            passed = [theirs.fileno(), *pass_fds]
            self.enter_context(guarded_python(arguments, variables, self._log, pass_fds=passed))

    def send(self, function: str, *arguments: Any) -> None:
        """Start a call. `function` is `module:name`, so that this process need not import it."""
        with suppress(OSError):  # It has died or stalled, which the wait for its result will tell.
            self._connection.send((function, arguments, dict(known_originals())))

    def has_answered(self, seconds: float) -> bool:
        """Wait this long at most for a message, or for the child's end."""
        return self._connection.poll(seconds)

    def result(self, stall_minutes: float | None = None) -> Any:
        """Wait for the call's result. A `Failure` that it raised is raised here."""
        return results_of([self], stall_minutes)[0]


def call_in_child(function: str, *arguments: Any) -> Any:
    with Child() as child:
        child.send(function, *arguments)
        return child.result()


def results_of(
    children: Sequence[Child], stall_minutes: float | None, work: Path | None = None
) -> list[Any]:
    """Wait for the call of each child, and raise as soon as one fails.

    With the `work` folder of a step, the calls are its job. Then, as for a worker, that folder
    shows their progress and keeps the log of one that fails, and the error says whether to retry.
    """
    calls = [_PendingCall(child, stall_minutes, work) for child in children]
    while busy := [call for call in calls if not call.is_done]:
        for call in _with_a_message(busy):
            call.receive()
        for call in (call for call in busy if not call.is_done):
            call.check_progress()
    return [call.result for call in calls]


class _PendingCall:
    def __init__(self, child: Child, stall_minutes: float | None, work: Path | None) -> None:
        self.connection, self._log, self._prefix = child._connection, child._log, child._prefix
        self._work, self._timer = work, StallTimer(child._heartbeat, stall_minutes, work)
        self._answers = child.answers
        self._crash: Failure | None = None
        self.is_done = False
        self.result: Any = None

    def receive(self) -> None:
        try:
            kind, value = self.connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if kind == "result":
            self.is_done, self.result = True, value
        elif kind == "failure":
            raise job_failure(value, self._log, self._work) if self._work else value
        elif kind == "question":
            with suppress(OSError):  # Its death shows in the next message.
                self.connection.send(self._answers and self._answers(value))
        elif kind == "crash":
            self._crash = value  # Its traceback is in the log once the process has ended.
        else:
            level, message, progress = value
            extra = {"progress": progress} if self._work else {}
            log.log(level, "%s%s", self._prefix, message, extra=extra)

    def check_progress(self) -> None:
        if not (minutes := self._timer.stalled_for()):
            return
        if self._work:
            raise stall_failure(minutes, self._log, self._work)
        raise ChildDied(
            f"The model's process made no progress for {minutes:g} minutes (train.stall_minutes)."
        )

    def _death(self) -> Failure:
        if self._work:
            return job_failure(self._crash, self._log, self._work)
        ending = last_lines(self._log, 5) if self._log.exists() else ""
        return ChildDied(f"The model's process died.\n{ending}".strip())


def _with_a_message(calls: list[_PendingCall]) -> list[_PendingCall]:
    """Those that have a message, or have ended, within a moment."""
    try:
        ready = wait([call.connection for call in calls], _SECONDS_BETWEEN_LOOKS)
    except OSError:  # Another thread has closed a child.
        return [call for call in calls if call.connection.closed]
    return [call for call in calls if call.connection in ready]


def ask_parent(question: Any) -> Any:
    """In a child's call: what `Child.answers` returns for this. None in any other process."""
    if not _parent:
        return None
    _parent.send(("question", question))
    return _parent.recv()


def serve(descriptor: int) -> None:
    """The child's `main`. Any error but a `Failure` ends it, as its state is then unknown."""
    global _parent
    for name in [name for name in os.environ if name.startswith(_OF_A_LAUNCHER)]:
        del os.environ[name]
    connection, core = Connection(descriptor), logging.getLogger("sft_core")
    _parent = connection
    core.addHandler(_ToParent(connection))
    core.setLevel(logging.INFO)
    threading.Thread(target=heartbeat_while_files_move, daemon=True).start()
    while True:
        try:
            function, arguments, originals = connection.recv()
            known_originals().update(originals)
            connection.send(("result", resolve_name(function)(*arguments)))
        except Exception as error:
            if not isinstance(failure := explained(error), Failure):
                connection.send(("crash", as_failure(error)))
                raise
            connection.send(("failure", failure))


class _ToParent(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        progress = getattr(record, "progress", None)
        self._connection.send(("log", (record.levelno, record.getMessage(), progress)))
