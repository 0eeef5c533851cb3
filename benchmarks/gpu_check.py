"""`make gpu-check`: runs the parts of gpu_parts.py in turn, and reports on them in one JSON file.

Each part is a process of its own, with a time limit, so whatever it does the others still run.
"""

import json
import logging
import os
import re
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from pydantic_core import to_json

from sft_core.base.errors import Failure
from sft_core.base.locations import write_atomically
from sft_core.config.settings import TrainSettings
from sft_core.host.devices import holding_devices_as, reserved, this_host
from sft_core.host.processes import guarded, last_lines, python_command, scratch_folder
from sft_core.store import Home

ROOT = Path(__file__).parent.parent
FOUND = "found.json"
"""In a part's working folder, what it has found so far. In the end that includes `passed`."""

_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|KEY|AUTH|CREDENTIAL|WEBHOOK", re.IGNORECASE)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")
_LOG_LINES = 80


class Part(NamedTuple):
    name: str
    seconds: float
    """Its time limit, to which is added whatever the parts before it have left of theirs."""
    program: tuple[str, ...] = ("-m", "benchmarks.gpu_parts")
    """For Python. The name is appended."""


# 520 seconds in all, to end within nine minutes.
PARTS = (
    Part("host", 30),
    Part("tests", 100),
    Part("doctor", 140),
    Part("weights", 70),
    Part("graded", 85),
    Part("long", 95),
)


def check(parts: Sequence[Part], file: Path) -> bool:
    """Whether every part has passed. The file is whole at any moment."""
    entries: dict[str, dict[str, Any]] = {part.name: {"status": "waiting"} for part in parts}
    report = {"passed": False, "started": datetime.now(UTC), "seconds": 0, "parts": entries}
    started = deadline = time.monotonic()

    def save() -> None:
        report["passed"] = all(each["status"] == "passed" for each in entries.values())
        report["seconds"] = round(time.monotonic() - started)
        write_atomically(file, to_json(report, indent=1, inf_nan_mode="strings").decode())

    file.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder() as scratch:
        for part in parts:
            print(f"{part.name:8}", end=" ", flush=True)
            deadline += part.seconds
            for entry in _run(part, scratch / part.name, deadline):
                entries[part.name] = entry
                save()
            print(f"{entry['status']} in {entry['seconds']} s. {entry['found'].get('summary', '')}")
    print(f"The report is {file}")
    return bool(report["passed"])


def _run(part: Part, folder: Path, deadline: float) -> Iterator[dict[str, Any]]:
    """Yields the part's entry in the report whenever that changes."""
    started, log = time.monotonic(), folder / "part.log"

    def found() -> dict[str, Any]:
        return json.loads((folder / FOUND).read_bytes()) if (folder / FOUND).exists() else {}

    def entry(status: str, so_far: dict[str, Any]) -> dict[str, Any]:
        seconds, limit = round(time.monotonic() - started), round(deadline - started)
        return {"status": status, "seconds": seconds, "limit": limit, "found": so_far}

    folder.mkdir()
    with guarded(python_command(*part.program, part.name), _environment(folder), log) as process:
        told = None
        while (is_running := process.poll() is None) and time.monotonic() < deadline:
            if (latest := found()) != told:
                yield entry("running", told := latest)
            time.sleep(0.2)
    if (latest := found()).pop("passed", False):
        yield entry("passed", latest)
        return
    logs = sorted(folder.rglob("*.log"))  # Its workers' too.
    ends = {str(each.relative_to(folder)): last_lines(each, _LOG_LINES) for each in logs}
    yield entry("timed out" if is_running else "failed", latest) | {"logs": ends}


def _environment(folder: Path) -> dict[str, str]:
    """A part calls no server, and sees neither the user's store nor their login to the Hub."""
    paths = filter(None, [str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    return {
        "PYTHONPATH": os.pathsep.join(str(Path(each).absolute()) for each in paths),
        "TMPDIR": str(folder),
        "SFT_HOME": str(folder / "home"),
        "HF_HOME": str(folder / "hub"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def forget_secrets() -> None:
    """No part can then print one into the report."""
    for name, value in list(os.environ.items()):
        if _SECRET_NAME.search(name) or _URL_WITH_LOGIN.search(value):
            del os.environ[name]


def main(file: Annotated[Path, typer.Argument(help="Where to write the report.")]) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the weights are deleted.
    forget_secrets()
    with holding_devices_as("`make gpu-check`"), ExitStack() as held:
        # Wait for any run that has the GPUs. If the driver is broken, the parts will say so.
        with suppress(Failure):
            held.enter_context(reserved(Home.default(), [this_host(TrainSettings())]))
        raise typer.Exit(0 if check(PARTS, file.absolute()) else 1)


if __name__ == "__main__":
    typer.run(main)
