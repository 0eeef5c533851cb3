"""Runs the data steps as a user does, and measures their time and memory."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import psutil

from benchmarks import workloads
from sft_core.host.processes import free_port

SFT = str(Path(sys.executable).parent / "sft")


class DataSteps(NamedTuple):
    record: dict[str, Any]
    peak_bytes: int
    """Of the run's process and its children together."""

    @property
    def steps(self) -> list[dict[str, Any]]:
        return [step for step in self.record["steps"] if step["status"] != "skipped"]

    @property
    def seconds(self) -> float:
        return sum(step["seconds"] for step in self.steps)

    def __str__(self) -> str:
        each = ", ".join(f"{step['name']} {step['seconds']:.1f}" for step in self.steps)
        return f"{self.seconds:.1f} s ({each}), {self.peak_bytes / 1e9:.2f} GB"


@contextmanager
def serving(variables: dict[str, str] | None = None) -> Iterator[None]:
    """A server for the SFT_HOME of the environment, so that no run has to start its own."""
    os.environ.pop("PREFECT_API_URL", None)
    command = [SFT, "serve", "chat", "--port", str(free_port())]
    environment, quiet = os.environ | (variables or {}), subprocess.DEVNULL
    server = subprocess.Popen(command, stdout=quiet, stderr=quiet, env=environment)
    try:
        subprocess.run([SFT, "env"], capture_output=True, check=True, env=environment)
        yield
    finally:
        server.terminate()
        server.wait()


def run_data_steps(data: Path, *options: str) -> DataSteps:
    options += ("--model", workloads.SMALL_MODEL, "--data", str(data), "--until", "tokenize")
    return measured_run("cot-verify", *options)


def measured_run(recipe: str, *options: str) -> DataSteps:
    with TemporaryFile() as printed:
        command = [SFT, "run", recipe, *options, "--json"]
        run, peak = psutil.Popen(command, stdout=printed, stderr=subprocess.DEVNULL), 0
        while run.poll() is None:
            with suppress(psutil.Error):
                family = (run, *run.children(recursive=True))
                peak = max(peak, sum(process.memory_info().rss for process in family))
            time.sleep(0.1)
        printed.seek(0)
        record = json.load(printed)
    if record["error"]:
        raise SystemExit(record["error"])
    return DataSteps(record, peak)
