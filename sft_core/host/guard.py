"""Runs a command, and takes it and all its descendants down when standard input closes.

The parent holds the other end of that pipe, so it closes however the parent ends, SIGKILL
included. Over SSH a host can vanish and close nothing, so there silence counts as well.
This file runs as a script.
"""

import os
import select
import signal
import subprocess
import sys
import threading
from typing import Any


def main(grace_seconds: float, silence_seconds: float | None, command: list[str]) -> None:
    if os.getpgrp() != os.getpid():
        os.setpgrp()
    # The guard has no files open but those that its parent meant for the command.
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, close_fds=False)
    watch(child, grace_seconds, silence_seconds)


def watch(child: Any, grace_seconds: float = 0, silence_seconds: float | None = None) -> None:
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
    finally:
        # DeepSpeed's ranks outlive their launcher. This ends them, and the guard with them.
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(float(sys.argv[1]), float(sys.argv[2]) or None, sys.argv[3:])
