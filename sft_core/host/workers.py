"""Both ends of the line between a step and a worker process that loads a model for it.

They talk through files in one folder: the job going in; log records, signs of progress, errors and
the result coming out. An exit status is never believed: DeepSpeed's can be 0 after a kill.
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
from typing import TypeVar

import psutil

from sft_core.base import errors
from sft_core.base.frozen import Frozen
from sft_core.host.processes import guarded, last_lines
from sft_core.store.outputs import FAILED_LOGS, Figures

log = logging.getLogger(__name__)

Job = TypeVar("Job", bound=Frozen)

_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_BEAT = "SFT_BEAT_FILE"
# Until its first sign of progress a worker is loading, for which it gets at least this long.
_LOADING_MINUTES = 15
_FULL_BELOW_BYTES = 1 << 20
_BYTES_FOR_A_BEAT = 1 << 28


@dataclass(frozen=True)
class Worker:
    arguments: list[str]
    """For Python. The folder of the exchange is appended."""
    job: Frozen
    environment: Mapping[str, str]
    host: str | None = None


def run_workers(
    workers: Sequence[Worker], folder: Path, stall_minutes: float | None = None
) -> list[Figures]:
    """Run them side by side, logging what they log, and return their results."""
    with ExitStack() as stack:
        exchanges = [
            stack.enter_context(_Exchange(worker, folder / f"worker-{index}"))
            for index, worker in enumerate(workers)
        ]
        running = list(exchanges)
        while running:
            time.sleep(0.1)
            for exchange in list(running):
                ended = exchange.process.poll() is not None
                exchange.pass_on_log()
                if not ended:
                    exchange.check_progress(stall_minutes)
                elif exchange.result.exists():
                    running.remove(exchange)
                else:
                    raise _failure(exchange, exchanges)
    return [json.loads(exchange.result.read_bytes()) for exchange in exchanges]


def serve_job(kind: type[Job], work: Callable[[Job], Figures]) -> None:
    """The whole `main` of a worker."""
    exchange, rank = Path(sys.argv[-1]), int(os.environ.get("RANK", "0"))
    if rank == 0:
        core = logging.getLogger("sft_core")
        core.addHandler(_Sender(exchange / "events.jsonl"))
        core.setLevel(logging.INFO)
    threading.Thread(target=_beat_while_files_move, daemon=True).start()
    try:
        result = work(kind.model_validate_json((exchange / "job.json").read_bytes()))
        if os.environ.get("LOCAL_RANK", "0") == "0":
            _write(exchange / "result.json", result)
    except Exception as error:
        try:
            _write(exchange / f"error-{time.time_ns()}-{rank}.json", _describe(error))
            traceback.print_exc()
        finally:
            os._exit(1)  # A clean exit would wait for the other ranks.
    sys.stdout.flush()


def heartbeat() -> None:
    """From a worker: some work got done."""
    if file := os.environ.get(_BEAT):
        Path(file).touch()


def _beat_while_files_move() -> None:
    """Loading, saving or hashing a large model may take longer than a stall is allowed to."""

    def moved() -> int:
        counters = psutil.Process().io_counters()
        return counters.read_chars + counters.read_bytes + counters.write_chars

    # Some sandboxes keep no such counters.
    with suppress(AttributeError, OSError, ValueError, RuntimeError, psutil.Error):
        last = moved()
        while True:
            time.sleep(1)
            if (now := moved()) - last > _BYTES_FOR_A_BEAT:
                last = now
                heartbeat()


class _Sender(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps([record.levelno, record.getMessage(), getattr(record, "progress", None)])


class _Exchange(ExitStack):
    def __init__(self, worker: Worker, folder: Path) -> None:
        super().__init__()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / "job.json").write_bytes(worker.job.model_dump_json().encode())
        (folder / "events.jsonl").touch()
        self.folder, self.result, self.log = folder, folder / "result.json", folder / "worker.log"
        self._events = self.enter_context((folder / "events.jsonl").open("rb"))
        self._unfinished = b""
        # The file's time is another host's, so it is only ever compared with itself.
        self._beat, self._last_beat, self._heard = folder / "beat", 0, time.monotonic()
        environment = {**_ENVIRONMENT, _BEAT: str(self._beat), **worker.environment}
        command = [sys.executable, *worker.arguments, str(folder)]
        self.process = self.enter_context(guarded(command, environment, self.log, host=worker.host))

    def pass_on_log(self) -> None:
        *lines, self._unfinished = (self._unfinished + self._events.read()).split(b"\n")
        for level, message, progress in map(json.loads, lines):
            log.log(level, "%s", message, extra={"progress": progress})

    def check_progress(self, stall_minutes: float | None) -> None:
        latest = self._beat.stat().st_mtime_ns if self._beat.exists() else 0
        if latest != self._last_beat:
            self._last_beat, self._heard = latest, time.monotonic()
        if stall_minutes is None:
            return
        allowed = stall_minutes if latest else max(stall_minutes, _LOADING_MINUTES)
        if time.monotonic() - self._heard > 60 * allowed:
            raise errors.Transient(
                f"The worker made no progress for {allowed:g} minutes (train.stall_minutes), "
                f"and was killed. Its log is {_kept(self.log)}"
            )


def _write(path: Path, value: object) -> None:
    path.with_suffix(".part").write_text(json.dumps(value))
    path.with_suffix(".part").replace(path)


def _describe(error: Exception) -> tuple[str, str]:
    if isinstance(error, errors.Failure):
        return type(error).__name__, str(error)
    return "Transient", f"{type(error).__name__}: {error}"


def _failure(dead: _Exchange, exchanges: Sequence[_Exchange]) -> errors.Failure:
    """The first error is the cause: the ranks that fail after it only lost a peer."""
    # Each library words a full disk in its own way, and then the error cannot be written either.
    if shutil.disk_usage(dead.folder).free < _FULL_BELOW_BYTES:
        return errors.Failure(f"No space is left for {dead.folder.parent}. {errors.MAKE_ROOM}")
    reports = [file for exchange in exchanges for file in exchange.folder.glob("error-*.json")]
    if first := min(reports, key=lambda file: file.name, default=None):
        kind, message = json.loads(first.read_bytes())
        if kind == "Transient":
            message += f"\nThe worker's log is {_kept(first.parent / 'worker.log')}"
        return getattr(errors, kind)(message)
    kept = _kept(dead.log)
    return errors.Transient(f"The worker died. The end of {kept}:\n{last_lines(kept, 5)}")


def _kept(log_file: Path) -> Path:
    """Moves it to a name that the next attempt leaves alone."""
    (folder := log_file.parents[1] / FAILED_LOGS).mkdir(exist_ok=True)
    kept = folder / f"attempt-{len(list(folder.iterdir())) + 1}.log"
    log_file.rename(kept)
    return kept
