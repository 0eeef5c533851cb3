"""Telling slow work from stalled work, and background threads that keep watch.

A child process shows its progress by a *heartbeat*: it touches a file that its parent looks at.
This process's own progress is its `Activity`, which the kernel counts.
"""

import multiprocessing.pool
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

Result = TypeVar("Result")

HEARTBEAT_VARIABLE = "SFT_BEAT_FILE"
LOADING_MINUTES = 15
"""The least time that a child gets to load a model, however little a stall may take."""

_THIS_PROCESS = Path("/proc/self")
_READ_AND_WRITTEN = ("rchar", "wchar")
_BYTES_FOR_A_HEARTBEAT = 1 << 28
# A thread that only polls stays well below both.
_LEAST_BYTES = 1 << 16
_LEAST_SHARE_OF_A_CORE = 0.05

_received = 0


def heartbeat() -> None:
    """Called in a child process, to say that it is making progress."""
    if file := os.environ.get(HEARTBEAT_VARIABLE):
        Path(file).touch()


def heartbeat_while_files_move() -> None:
    """Loading, saving or hashing a large model may take longer than a stall is allowed to.

    Unlike `Activity`, this ignores CPU time, since a rank spins while it waits for a dead peer.
    """
    counters = (*_READ_AND_WRITTEN, "read_bytes")  # Weights are read through a memory map.
    with suppress(OSError):
        last = _bytes_of(_THIS_PROCESS, counters)
        while True:
            time.sleep(1)
            if (now := _bytes_of(_THIS_PROCESS, counters)) - last > _BYTES_FOR_A_HEARTBEAT:
                last = now
                heartbeat()


class StallTimer:
    """The parent's side of a heartbeat. It times the child's silence, from the start of one job."""

    def __init__(self, file: Path, minutes: float | None, work: Path | None = None) -> None:
        """A job with a `work` folder shows its progress there, for `sft status`. Until its first
        heartbeat it counts as loading."""
        file.unlink(missing_ok=True)
        self._file, self._minutes, self._work = file, minutes, work
        # The file's time may be another host's, so it is only ever compared with itself.
        self._last_beat, self._heard = 0, time.monotonic()

    def stalled_for(self) -> float | None:
        """The minutes of silence that were allowed, once they have passed."""
        beat = 0
        with suppress(FileNotFoundError):
            beat = self._file.stat().st_mtime_ns
        if beat != self._last_beat:
            self._last_beat, self._heard = beat, time.monotonic()
            if self._work:
                with suppress(OSError):
                    os.utime(self._work)
        if self._minutes is None:
            return None
        is_loading = self._work and not beat
        allowed = max(self._minutes, LOADING_MINUTES) if is_loading else self._minutes
        return allowed if time.monotonic() - self._heard > 60 * allowed else None


def note_bytes(count: int) -> None:
    """Count bytes that came from a socket and are not written out, which the kernel misses."""
    global _received
    _received += count


class Activity:
    """The I/O and CPU time of the calling thread, of native threads, and of any that start later.

    The Python threads that are there already are left out: Prefect's keep busy with the server,
    however stuck the work is.
    """

    def __init__(self) -> None:
        self._others = {thread.native_id: (0, 0.0) for thread in threading.enumerate()}
        del self._others[threading.current_thread().native_id]
        self._last = self._totals()

    def has_moved(self) -> bool:
        """Whether there has been any to speak of since the last call."""
        before, self._last = self._last, self._totals()
        count, busy, elapsed = (now - then for now, then in zip(self._last, before, strict=True))
        return count >= _LEAST_BYTES or busy >= max(_LEAST_SHARE_OF_A_CORE * elapsed, 0.05)

    def _totals(self) -> tuple[int, float, float]:
        for thread in psutil.Process().threads():
            if thread.id in self._others:
                with suppress(OSError):  # One that has ended keeps its last figures.
                    count = _bytes_of(_THIS_PROCESS / "task" / str(thread.id))
                    self._others[thread.id] = (count, thread.user_time + thread.system_time)
        count, seconds = _received, time.process_time()
        with suppress(OSError):
            count += _bytes_of(_THIS_PROCESS)
        others = self._others.values()
        count, seconds = count - sum(n for n, _ in others), seconds - sum(s for _, s in others)
        return count, seconds, time.monotonic()


def _bytes_of(task: Path, counters: Sequence[str] = _READ_AND_WRITTEN) -> int:
    """The sum of the kernel's I/O counters. Raises `OSError` in a sandbox that keeps none."""
    found = dict(line.split(": ") for line in (task / "io").read_text().splitlines())
    return sum(int(found.get(name, 0)) for name in counters)


@contextmanager
def every(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """Call `action` at this interval, in a thread, until the block ends."""
    finished = threading.Event()

    def repeat() -> None:
        while not finished.wait(seconds):
            action()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def call_within(seconds: float, call: Callable[..., Result], *arguments: Any) -> Result:
    """Raises `TimeoutError` if the call takes longer. It cannot be killed, so it is abandoned."""
    with multiprocessing.pool.ThreadPool(1) as pool:
        try:
            return pool.apply_async(call, arguments).get(seconds)
        except multiprocessing.TimeoutError:
            raise TimeoutError(f"no answer in {seconds:g} s") from None
