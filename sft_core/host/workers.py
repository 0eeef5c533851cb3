"""Worker processes, which load models so that the flow's own process never has to.

A step and its worker talk through files in one folder. The job goes in. Log records, heartbeats,
errors and the result come out. An exit status is ignored, as DeepSpeed's can be 0 after a kill.
"""

import json
import logging
import os
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sft_core.base import errors
from sft_core.base.frozen import Frozen
from sft_core.base.locations import write_atomically
from sft_core.host.fork_server import guarded_python
from sft_core.host.processes import last_lines
from sft_core.host.watchdog import HEARTBEAT_VARIABLE, heartbeat_while_files_move
from sft_core.store import Figures
from sft_core.store.outputs import FAILED_LOGS

log = logging.getLogger(__name__)

ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# Until its first heartbeat a worker is loading, for which it gets at least this long.
LOADING_MINUTES = 15
_FULL_BELOW_BYTES = 1 << 20
# With the same job, these come back. Devices, peers and disks raise RuntimeError or OSError.
_OF_THE_CODE = (
    *(TypeError, ValueError, AttributeError, LookupError),
    *(NotImplementedError, ImportError, AssertionError),
)
_OF_A_FILE = (json.JSONDecodeError, UnicodeError)


@dataclass(frozen=True)
class Worker:
    """How to start a worker, and its first job."""

    arguments: list[str]
    """For Python. The worker's folder is appended."""
    job: Frozen
    environment: Mapping[str, str]
    host: str | None = None
    resident: bool = False
    """Whether it stays after a job, and waits for the next."""


class RunningWorker(ExitStack):
    """The step's side of a worker. Closing it kills the process."""

    def __init__(self, worker: Worker, folder: Path) -> None:
        super().__init__()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self.folder, self.result, self.log = folder, folder / "result.json", folder / "worker.log"
        self._resident, self._heartbeat = worker.resident, folder / "beat"
        (events := folder / "events.jsonl").touch()
        self._events, self._partial_line = self.enter_context(events.open("rb")), b""
        self.send(worker.job)
        variables = ENVIRONMENT | {HEARTBEAT_VARIABLE: str(self._heartbeat), **worker.environment}
        arguments = [*worker.arguments, str(folder)]
        self.process = self.enter_context(
            guarded_python(arguments, variables, self.log, worker.host)
        )

    def send(self, job: Frozen) -> None:
        for file in (self.result, self._heartbeat):
            file.unlink(missing_ok=True)
        # The heartbeat's time is another host's, so it is only ever compared with itself.
        self._last_heartbeat, self._heard = 0, time.monotonic()
        write_atomically(self.folder / "job.json", job.model_dump_json())

    def has_stopped(self) -> bool:
        """Whether it has finished its job or died. Logs what it has logged since the last call."""
        stopped = self.process.poll() is not None or (self._resident and self.result.exists())
        *lines, self._partial_line = (self._partial_line + self._events.read()).split(b"\n")
        for level, message, progress in map(json.loads, lines):
            log.log(level, "%s", message, extra={"progress": progress})
        return stopped

    def check_progress(self, work: Path, stall_minutes: float | None) -> None:
        latest = self._heartbeat.stat().st_mtime_ns if self._heartbeat.exists() else 0
        if latest != self._last_heartbeat:
            self._last_heartbeat, self._heard = latest, time.monotonic()
            with suppress(OSError):  # `sft status` looks for progress in the work folder.
                os.utime(work)
        if stall_minutes is None:
            return
        allowed = stall_minutes if latest else max(stall_minutes, LOADING_MINUTES)
        if time.monotonic() - self._heard > 60 * allowed:
            raise errors.Transient(
                f"The worker made no progress for {allowed:g} minutes (train.stall_minutes), "
                f"and was killed. Its log is {_keep_log(self.log, work)}"
            )


def run_workers(
    workers: Sequence[Worker], work: Path, stall_minutes: float | None = None
) -> list[Figures]:
    """Run the workers side by side, each on its one job, and return their results."""
    with ExitStack() as stack:
        running = [
            stack.enter_context(RunningWorker(worker, work / f"worker-{index}"))
            for index, worker in enumerate(workers)
        ]
        return await_results(running, work, stall_minutes)


def await_results(
    workers: Sequence[RunningWorker], work: Path, stall_minutes: float | None
) -> list[Figures]:
    """`work` is the work folder of their jobs, which keeps the log of a worker that fails."""
    busy = list(workers)
    while busy:
        time.sleep(0.05)
        for worker in list(busy):
            if not worker.has_stopped():
                worker.check_progress(work, stall_minutes)
            elif worker.result.exists():
                busy.remove(worker)
            else:
                raise _failure(worker, workers, work)
    return [json.loads(worker.result.read_bytes()) for worker in workers]


def serve_job(kind: Any, work: Callable[[Any], Figures], resident: bool = False) -> None:
    """The whole `main` of a worker. `kind` is the type of its jobs."""
    folder, rank = Path(sys.argv[-1]), int(os.environ.get("RANK", "0"))
    if rank == 0:
        core = logging.getLogger("sft_core")
        core.addHandler(_EventWriter(folder / "events.jsonl"))
        core.setLevel(logging.INFO)
    threading.Thread(target=heartbeat_while_files_move, daemon=True).start()
    job = folder / "job.json"
    try:
        while True:
            result = work(TypeAdapter(kind).validate_json(job.read_bytes()))
            if resident:
                job.unlink()
            if os.environ.get("LOCAL_RANK", "0") == "0":
                write_atomically(folder / "result.json", json.dumps(result))
            if not resident:
                break
            while not job.exists():
                time.sleep(0.02)
    except Exception as error:
        try:
            described = _described(error)
            write_atomically(folder / f"error-{time.time_ns()}-{rank}.json", json.dumps(described))
            traceback.print_exc()
        finally:
            os._exit(1)  # A clean exit would wait for the other ranks.
    sys.stdout.flush()


def _described(error: Exception) -> tuple[str, str]:
    """The kind of `Failure` that the step is to raise, and its message."""
    if isinstance(error, errors.Failure):
        return type(error).__name__, str(error)
    is_certain = isinstance(error, _OF_THE_CODE) and not isinstance(error, _OF_A_FILE)
    return "Crash" if is_certain else "Transient", f"{type(error).__name__}: {error}"


class _EventWriter(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps([record.levelno, record.getMessage(), getattr(record, "progress", None)])


def _failure(dead: RunningWorker, workers: Sequence[RunningWorker], work: Path) -> errors.Failure:
    """The first error is the cause: the ranks that fail after it only lost a peer."""
    # Each library words a full disk in its own way, and then the error cannot be written either.
    if min(shutil.disk_usage(each).free for each in (dead.folder, work)) < _FULL_BELOW_BYTES:
        return errors.Failure(f"No space is left for {work}. {errors.MAKE_ROOM}")
    reports = [file for worker in workers for file in worker.folder.glob("error-*.json")]
    if first := min(reports, key=lambda file: file.name, default=None):
        kind, message = json.loads(first.read_bytes())
        if kind in ("Crash", "Transient"):
            message += f"\nThe worker's log is {_keep_log(first.parent / 'worker.log', work)}"
        return getattr(errors, kind)(message)
    kept = _keep_log(dead.log, work)
    return errors.Transient(f"The worker died. The end of {kept}:\n{last_lines(kept, 5)}")


def _keep_log(log_file: Path, work: Path) -> Path:
    """Move the log to a name that the next attempt does not overwrite."""
    (folder := work / FAILED_LOGS).mkdir(exist_ok=True)
    return Path(shutil.move(log_file, folder / f"attempt-{len(list(folder.iterdir())) + 1}.log"))
