"""Runs a command, and takes it and all its descendants down when standard input closes.

The parent holds the other end of that pipe, so it closes however the parent ends, SIGKILL
included. This file runs as a script, as the leader of a new process group.
"""

import os
import signal
import subprocess
import sys
import threading


def main(grace_seconds: float, command: list[str]) -> None:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def stop_when_orphaned() -> None:
        os.read(sys.stdin.fileno(), 1)
        threading.Timer(grace_seconds, child.kill).start()
        child.terminate()

    threading.Thread(target=stop_when_orphaned, daemon=True).start()
    print(f"{command[0]} ended with status {child.wait()}", flush=True)
    # DeepSpeed's ranks outlive their launcher. This ends them, and the guard with them.
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2:])
