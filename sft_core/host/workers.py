"""Workers: processes that do one job and end, such as DeepSpeed's ranks, on any host.

A step and its worker talk through files in one folder. The job goes in. Log records, heartbeats,
errors and the result come out. An exit status is ignored, as DeepSpeed's can be 0 after a kill.
A process that stays for many calls is a `Child` (child.py).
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
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sft_core.base import errors
from sft_core.base.frozen import Frozen
from sft_core.base.locations import write_atomically
from sft_core.host.fork_server import guarded_python
from sft_core.host.processes import Remote, last_lines
from sft_core.host.watchdog import HEARTBEAT_VARIABLE, StallTimer, heartbeat_while_files_move
from sft_core.store import Figures
from sft_core.store.outputs import FAILED_LOGS

log = logging.getLogger(__name__)

ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_FULL_BELOW_BYTES = 1 << 20
# With the same job, these come back. Devices, peers and disks raise RuntimeError or OSError.
_OF_THE_CODE = (
    *(TypeError, ValueError, AttributeError, LookupError),
    *(NotImplementedError, ImportError, AssertionError),
)
_OF_A_FILE = (json.JSONDecodeError, UnicodeError)


@dataclass(frozen=True)
class Worker:
    """How to start a worker, and its job."""

    arguments: list[str]
    """For Python. The worker's folder is appended."""
    job: Frozen
    environment: Mapping[str, str]
    host: Remote | None = None


def run_workers(
    workers: Sequence[Worker], work: Path, stall_minutes: float | None = None
) -> list[Figures]:
    """Run the workers side by side, and return their results. `work` is the work folder of their
    job, which keeps the log of a worker that fails."""
    with ExitStack() as stack:
        running = [
            stack.enter_context(_RunningWorker(worker, work / f"worker-{index}", stall_minutes))
            for index, worker in enumerate(workers)
        ]
        busy = list(running)
        while busy:
            time.sleep(0.05)
            for worker in list(busy):
                if not worker.has_ended():
                    if minutes := worker.timer.stalled_for():
                        raise stall_failure(minutes, worker.log, work)
                elif worker.result.exists():
                    busy.remove(worker)
                else:
                    raise _first_failure(worker, running, work)
        return [json.loads(worker.result.read_bytes()) for worker in running]


def serve_job(kind: Any, work: Callable[[Any], Figures]) -> None:
    """The whole `main` of a worker. `kind` is the type of its job."""
    folder, rank = Path(sys.argv[-1]), int(os.environ.get("RANK", "0"))
    if rank == 0:
        core = logging.getLogger("sft_core")
        core.addHandler(_EventWriter(folder / "events.jsonl"))
        core.setLevel(logging.INFO)
    threading.Thread(target=heartbeat_while_files_move, daemon=True).start()
    try:
        result = work(TypeAdapter(kind).validate_json((folder / "job.json").read_bytes()))
        if os.environ.get("LOCAL_RANK", "0") == "0":
            write_atomically(folder / "result.json", json.dumps(result))
    except Exception as error:
        try:
            failure = as_failure(error)
            report = json.dumps([type(failure).__name__, str(failure)])
            write_atomically(folder / f"error-{time.time_ns()}-{rank}.json", report)
            traceback.print_exc()
        finally:
            os._exit(1)  # A clean exit would wait for the other ranks.
    sys.stdout.flush()


def as_failure(error: Exception) -> errors.Failure:
    """A job's error as a `Crash` if the job would raise it again, and else as a `Transient`."""
    if isinstance(error, errors.Failure):
        return error
    is_certain = isinstance(error, _OF_THE_CODE) and not isinstance(error, _OF_A_FILE)
    return (errors.Crash if is_certain else errors.Transient)(f"{type(error).__name__}: {error}")


def job_failure(reported: errors.Failure | None, log_file: Path, work: Path) -> errors.Failure:
    """What a step raises for a process that has failed in its job, or died without a report."""
    # Each library words a full disk in its own way, and then the error cannot be written either.
    if min(shutil.disk_usage(each).free for each in (log_file.parent, work)) < _FULL_BELOW_BYTES:
        return errors.Failure(f"No space is left for {work}. {errors.MAKE_ROOM}")
    if reported is None:
        kept = _keep_log(log_file, work)
        return errors.Transient(f"The worker died. The end of {kept}:\n{last_lines(kept, 5)}")
    if type(reported) in (errors.Crash, errors.Transient):
        return type(reported)(f"{reported}\nThe worker's log is {_keep_log(log_file, work)}")
    return reported


def stall_failure(minutes: float, log_file: Path, work: Path) -> errors.Failure:
    return errors.Transient(
        f"The worker made no progress for {minutes:g} minutes (train.stall_minutes), "
        f"and was killed. Its log is {_keep_log(log_file, work)}"
    )


class _RunningWorker(ExitStack):
    """The step's side of a worker. Closing it kills the process."""

    def __init__(self, worker: Worker, folder: Path, stall_minutes: float | None) -> None:
        super().__init__()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self.folder, self.result, self.log = folder, folder / "result.json", folder / "worker.log"
        (events := folder / "events.jsonl").touch()
        self._events, self._partial_line = self.enter_context(events.open("rb")), b""
        write_atomically(folder / "job.json", worker.job.model_dump_json())
        self.timer = StallTimer(heartbeat := folder / "beat", stall_minutes, folder.parent)
        variables = ENVIRONMENT | {HEARTBEAT_VARIABLE: str(heartbeat), **worker.environment}
        arguments = [*worker.arguments, str(folder)]
        self._process = self.enter_context(
            guarded_python(arguments, variables, self.log, worker.host)
        )

    def has_ended(self) -> bool:
        """It also logs what the worker has logged since the last call."""
        has_ended = self._process.poll() is not None
        *lines, self._partial_line = (self._partial_line + self._events.read()).split(b"\n")
        for level, message, progress in map(json.loads, lines):
            log.log(level, "%s", message, extra={"progress": progress})
        return has_ended


class _EventWriter(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps([record.levelno, record.getMessage(), getattr(record, "progress", None)])


def _first_failure(
    dead: _RunningWorker, workers: Sequence[_RunningWorker], work: Path
) -> errors.Failure:
    """The first error is the cause: the ranks that fail after it only lost a peer."""
    reports = [file for worker in workers for file in worker.folder.glob("error-*.json")]
    if not (first := min(reports, key=lambda file: file.name, default=None)):
        return job_failure(None, dead.log, work)
    kind, message = json.loads(first.read_bytes())
    return job_failure(getattr(errors, kind)(message), first.parent / "worker.log", work)


def _keep_log(log_file: Path, work: Path) -> Path:
    """Move the log to a name that the next attempt does not overwrite."""
    (folder := work / FAILED_LOGS).mkdir(exist_ok=True)
    return Path(shutil.move(log_file, folder / f"attempt-{len(list(folder.iterdir())) + 1}.log"))
