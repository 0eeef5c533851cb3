"""Runs a command, and takes it and all its descendants down when standard input closes.

The parent holds the other end of that pipe, so it closes however the parent ends, SIGKILL
included. Another host can vanish and close nothing, so there silence counts as well.
This file runs as a script.
"""

import os
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36


def main(
    grace_seconds: float, silence_seconds: float | None, adopts: bool, command: list[str]
) -> None:
    """A guard that `adopts` becomes the parent of every descendant whose own parent has ended."""
    if os.getpgrp() != os.getpid():
        os.setpgrp()
    if adopts:
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # The guard has no files open but those that its parent meant for the command.
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, close_fds=False)
    watch(child, grace_seconds, silence_seconds, adopts)


def watch(
    child: Any, grace_seconds: float = 0, silence_seconds: float | None = None, adopts: bool = False
) -> None:
    """`child` is a `Popen`, or a `Fork`. This process must lead its group."""
    orphaned = threading.Event()

    def stop_when_orphaned() -> None:
        while select.select([0], [], [], silence_seconds)[0] and os.read(0, 1024):
            pass
        orphaned.set()
        threading.Timer(grace_seconds, child.kill).start()
        child.send_signal(signal.SIGTERM if grace_seconds else signal.SIGKILL)

    threading.Thread(target=stop_when_orphaned, daemon=True).start()
    try:
        status = child.wait()
        if not orphaned.is_set():
            print(f"The process ended with status {status}", flush=True)
        while adopts and (adopted := _children()):
            for each in adopted:
                os.kill(each, signal.SIGKILL)
            for each in adopted:
                os.waitpid(each, 0)
    finally:
        # DeepSpeed's ranks outlive their launcher. This ends them, and the guard with them.
        os.killpg(0, signal.SIGKILL)


def _children() -> list[int]:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended.
            if int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(folder.name))
    return found


if __name__ == "__main__":
    main(float(sys.argv[1]), float(sys.argv[2]) or None, sys.argv[3] == "1", sys.argv[4:])
