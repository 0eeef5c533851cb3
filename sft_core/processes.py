"""Child processes that cannot outlive their parent."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from sft_core import guard


@contextmanager
def guarded(
    arguments: list[str], environment: Mapping[str, str], log_file: Path, grace_seconds: float = 0
) -> Iterator[subprocess.Popen[bytes]]:
    """Run Python with these arguments, in the log's folder, until the block ends."""
    with log_file.open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-IS", guard.__file__, str(grace_seconds), sys.executable, *arguments],
            env={**environment, "PYTHONUNBUFFERED": "1", "PYTHONSAFEPATH": "1"},
            cwd=log_file.parent,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        process.communicate()
        with suppress(ProcessLookupError):  # Something is left only if the guard was killed.
            os.killpg(process.pid, signal.SIGKILL)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def last_lines(log_file: Path, count: int = 12) -> str:
    return "\n".join(log_file.read_text(errors="replace").splitlines()[-count:])
