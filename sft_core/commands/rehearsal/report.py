"""Running `sft doctor --train`, and collecting its checks with all else that a bug report needs."""

import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from sft_core.base.frozen import Frozen
from sft_core.base.versions import installed_versions
from sft_core.commands.doctor import Check, examine
from sft_core.commands.rehearsal.materials import write_small_config
from sft_core.commands.rehearsal.stages import Rehearsal
from sft_core.config.recipe import Request
from sft_core.host.fork_server import forking_from
from sft_core.host.hardware import cores, driver_version, gpus, host_memory
from sft_core.host.processes import last_lines
from sft_core.pipeline.preloading import fork_server
from sft_core.pipeline.resolving import resolve_in
from sft_core.store import Figures, Home
from sft_core.store.outputs import FAILED_LOGS

_LIBRARIES = ("sft", "torch", "transformers", "trl", "peft", "accelerate", "deepspeed")
_KERNELS = ("bitsandbytes", "flash-attn", "liger-kernel", "triton")


class Report(Frozen):
    checks: tuple[Check, ...]
    settings: dict[str, Any]
    """The recipe's `model`, `lora` and `train`. Its data settings are left out."""
    figures: Figures
    host: dict[str, Any]
    versions: dict[str, str]
    logs: tuple[str, ...]
    """The last lines of each worker that failed."""


def rehearse(home: Home, request: Request, on_small_model: bool) -> Report:
    """Run the rehearsal. With `on_small_model`, a small built-in config replaces the model."""
    with _scratch(home) as folder, forking_from(fork_server()) as server:
        server.start()  # The workers are forks, as in a run.
        if on_small_model:
            config = write_small_config(folder / "config", for_gpu=bool(gpus()))
            request = request.but(model=str(config))
        recipe = resolve_in(home, request).recipe
        rehearsal = Rehearsal(home, recipe, folder)
        return Report(
            checks=(*examine(home), *rehearsal.checks()),
            settings=recipe.model_dump(mode="json", include={"model", "lora", "train"}),
            figures=rehearsal.figures,
            host=this_machine(),
            versions=library_versions(),
            logs=tuple(last_lines(file, 40) for file in _failed_logs(folder)),
        )


@contextmanager
def _scratch(home: Home) -> Iterator[Path]:
    """A temporary folder in SFT_HOME, which all nodes see. Failed workers' logs outlast it."""
    home.work("").mkdir(parents=True, exist_ok=True)
    folder = Path(mkdtemp(prefix="rehearsal-", dir=home.work("")))
    try:
        yield folder
    finally:
        logs = {file: file.read_bytes() for file in _failed_logs(folder)}
        shutil.rmtree(folder, ignore_errors=True)
        for file, content in logs.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)


def _failed_logs(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"**/{FAILED_LOGS}/*.log"))


def this_machine() -> dict[str, Any]:
    reported = ("index", "name", "memory", "capability")
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "cores": cores(),
        "memory": host_memory(),
        "driver": driver_version(),
        "gpus": [{key: getattr(gpu, key) for key in reported} for gpu in gpus()],
    }


def library_versions() -> dict[str, str]:
    return installed_versions(*_LIBRARIES, *_KERNELS)
