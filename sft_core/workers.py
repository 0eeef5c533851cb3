"""Both ends of the line between a step and a worker process that loads a model for it.

They talk through files in one folder: the job going in; log records, errors and the result coming
out. An exit status is never believed, since DeepSpeed's launcher can exit with 0 after a kill.
"""

import errno
import json
import logging
import os
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from sft_core import errors
from sft_core.frozen import Frozen
from sft_core.processes import guarded, last_lines
from sft_core.store.outputs import Figures

log = logging.getLogger(__name__)

Job = TypeVar("Job", bound=Frozen)

_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


@dataclass(frozen=True)
class Worker:
    arguments: list[str]
    """For Python. The folder of the exchange is appended."""
    job: Frozen
    environment: Mapping[str, str]


def run_workers(workers: Sequence[Worker], folder: Path) -> list[Figures]:
    """Run them side by side, logging what they log, and return their results."""
    exchanges = [folder / f"worker-{index}" for index in range(len(workers))]
    with ExitStack() as stack:
        running = []
        for worker, exchange in zip(workers, exchanges, strict=True):
            shutil.rmtree(exchange, ignore_errors=True)
            exchange.mkdir(parents=True)
            (exchange / "job.json").write_bytes(worker.job.model_dump_json().encode())
            environment = {**_ENVIRONMENT, **os.environ, **worker.environment}
            command = [*worker.arguments, str(exchange)]
            process = stack.enter_context(guarded(command, environment, exchange / "worker.log"))
            running.append((process, exchange, stack.enter_context(_Relay(exchange))))
        while running:
            time.sleep(0.1)
            for process, exchange, relay in list(running):
                ended = process.poll() is not None
                relay.pass_on()
                if ended:
                    running.remove((process, exchange, relay))
                    if not (exchange / "result.json").exists():
                        raise _failure(exchange)
    return [json.loads((exchange / "result.json").read_bytes()) for exchange in exchanges]


def serve_job(kind: type[Job], work: Callable[[Job], Figures]) -> None:
    """The whole `main` of a worker."""
    exchange, rank = Path(sys.argv[-1]), int(os.environ.get("RANK", "0"))
    if rank == 0:
        core = logging.getLogger("sft_core")
        core.addHandler(_Sender(exchange / "events.jsonl"))
        core.setLevel(logging.INFO)
    try:
        result = work(kind.model_validate_json((exchange / "job.json").read_bytes()))
        if rank == 0:
            _write(exchange / "result.json", result)
    except Exception as error:
        traceback.print_exc()
        _write(exchange / f"error-{time.time_ns()}-{rank}.json", _describe(error))
        os._exit(1)  # A clean exit would wait for the other ranks.
    sys.stdout.flush()


class _Sender(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps([record.levelno, record.getMessage(), getattr(record, "progress", None)])


class _Relay:
    def __init__(self, exchange: Path) -> None:
        (exchange / "events.jsonl").touch()
        self._events = (exchange / "events.jsonl").open("rb")
        self._unfinished = b""

    def __enter__(self) -> "_Relay":
        return self

    def __exit__(self, *_: object) -> None:
        self._events.close()

    def pass_on(self) -> None:
        *lines, self._unfinished = (self._unfinished + self._events.read()).split(b"\n")
        for level, message, progress in map(json.loads, lines):
            log.log(level, "%s", message, extra={"progress": progress})


def _write(path: Path, value: object) -> None:
    path.with_suffix(".part").write_text(json.dumps(value))
    path.with_suffix(".part").replace(path)


def _describe(error: Exception) -> tuple[str, str]:
    if isinstance(error, errors.Failure):
        return type(error).__name__, str(error)
    disk_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
    return "Failure" if disk_full else "Transient", f"{type(error).__name__}: {error}"


def _failure(exchange: Path) -> errors.Failure:
    """The first error is the cause: the ranks that fail after it only lost a peer."""
    log_file = exchange / "worker.log"
    if first := min(exchange.glob("error-*.json"), default=None):
        kind, message = json.loads(first.read_bytes())
        where = f"\nThe worker's log is {log_file}" if kind == "Transient" else ""
        return getattr(errors, kind)(message + where)
    return errors.Transient(f"The worker died. The end of {log_file}:\n{last_lines(log_file, 5)}")
