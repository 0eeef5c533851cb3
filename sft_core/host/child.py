"""`Child`: a Python process whose functions this one calls, over a socket.

A worker (workers.py) suits jobs of minutes, on any host. A call here needs no files and no
polling. Whatever the function imports or sets stays out of the caller's process.
"""

import logging
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection, Pipe
from pkgutil import resolve_name
from typing import Any

from sft_core.base.errors import Failure, Transient, explained
from sft_core.host.fork_server import guarded_python
from sft_core.host.processes import last_lines, scratch_folder
from sft_core.host.watchdog import HEARTBEAT_VARIABLE, heartbeat_while_files_move
from sft_core.host.workers import ENVIRONMENT

log = logging.getLogger(__name__)

# The caller may be one rank of a training. With these, transformers would take the child for one.
_OF_A_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ACCELERATE_", "FSDP_")


class ChildDied(Transient):
    """The process has crashed, been killed, or stalled."""


class Child(ExitStack):
    """For one thread at a time, though any may close it. Closing it kills the process."""

    def __init__(
        self,
        environment: dict[str, str] | None = None,
        prefix: str = "",
        pass_fds: Sequence[int] = (),
    ) -> None:
        """What the child logs is logged here, after `prefix`."""
        super().__init__()
        self._prefix = prefix
        folder = self.enter_context(scratch_folder())
        self._log, self._heartbeat = folder / "child.log", folder / "beat"
        self._connection, theirs = Pipe()
        self.enter_context(self._connection)
        variables = ENVIRONMENT | {HEARTBEAT_VARIABLE: str(self._heartbeat)} | (environment or {})
        with theirs:
            script = f"from {__name__} import serve; serve({theirs.fileno()})"
            passed = [theirs.fileno(), *pass_fds]
            self.enter_context(
                guarded_python(["-c", script], variables, self._log, pass_fds=passed)
            )

    def send(self, function: str, *arguments: Any) -> None:
        """Start a call. `function` is `module:name`, so that this process need not import it."""
        try:
            self._connection.send((function, arguments))
        except OSError:
            raise self._death() from None

    def result(self, stall_minutes: float | None = None) -> Any:
        """Wait for the call's result. A `Failure` that it raised is raised here."""
        while True:
            try:
                self._await_message(stall_minutes)
                kind, value = self._connection.recv()
            except (EOFError, OSError):
                raise self._death() from None
            if kind == "failure":
                raise value
            if kind == "result":
                return value
            log.log(value[0], "%s%s", self._prefix, value[1])

    def _await_message(self, stall_minutes: float | None) -> None:
        self._heartbeat.unlink(missing_ok=True)
        while not self._connection.poll(stall_minutes and 60 * stall_minutes):
            if not self._heartbeat.exists():
                raise ChildDied(
                    f"The model's process made no progress for {stall_minutes:g} minutes "
                    "(train.stall_minutes)."
                )
            self._heartbeat.unlink()

    def _death(self) -> ChildDied:
        ending = last_lines(self._log, 5) if self._log.exists() else ""
        return ChildDied(f"The model's process died.\n{ending}".strip())


def call_in_child(function: str, *arguments: Any) -> Any:
    with Child() as child:
        child.send(function, *arguments)
        return child.result()


def serve(descriptor: int) -> None:
    """The child's `main`. Any error but a `Failure` ends it, as its state is then unknown."""
    for name in [name for name in os.environ if name.startswith(_OF_A_LAUNCHER)]:
        del os.environ[name]
    connection, core = Connection(descriptor), logging.getLogger("sft_core")
    core.addHandler(_ToParent(connection))
    core.setLevel(logging.INFO)
    threading.Thread(target=heartbeat_while_files_move, daemon=True).start()
    while True:
        function, arguments = connection.recv()
        try:
            connection.send(("result", resolve_name(function)(*arguments)))
        except (Failure, OSError) as error:
            if not isinstance(failure := explained(error), Failure):
                raise
            connection.send(("failure", failure))


class _ToParent(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self._connection.send(("log", (record.levelno, record.getMessage())))
