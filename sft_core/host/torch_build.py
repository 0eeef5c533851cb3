"""Whether the installed torch can use this host's GPUs and, if not, which build of it can."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from sft_core.base.errors import Failure
from sft_core.config.settings import TrainSettings
from sft_core.host.hardware import (
    USE_THE_CPU,
    Gpu,
    chosen_gpus,
    cuda_of_torch,
    torch_version,
    visible_gpus,
)

PUBLISHED = {
    "13.0": ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"),
    "12.6": ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"),
    "12.9": ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"),
}
"""The architectures of PyTorch's own builds for x86-64, by CUDA version. PyPI's comes first."""

# A driver runs every minor version of its CUDA, even a later one.
_FIRST_DRIVER = {"11": 450, "12": 525, "13": 580}
_QUESTION = """
import json, torch
print(json.dumps([torch.cuda.get_arch_list(), torch.cuda.is_available()]))
"""


class Answer(NamedTuple):
    """What torch says of itself."""

    architectures: Sequence[str]
    starts_cuda: bool


def check_torch(train: TrainSettings) -> None:
    """Refuse a torch that would fail on the run's GPUs, or leave them idle. Asking it takes
    seconds, so it is asked only if it is not a published build that is known to suit them."""
    torch = f"torch {torch_version()}"
    if not (cuda := cuda_of_torch()):
        if idle := visible_gpus():
            raise Failure(
                f"This host has a GPU ({idle[0].name}), but {torch} was built without CUDA. "
                f"{_remedy(idle)} {USE_THE_CPU}"
            )
        return
    chosen = chosen_gpus(train)
    is_published = re.fullmatch(r"torch [\d.]+(\+cu\d+)?", torch)
    if not chosen or (is_published and _suits(cuda, chosen)):
        return
    answer = _ask_torch()
    lacking = [gpu for gpu in chosen if not runs_on(answer.architectures, gpu.capability)]
    if answer.architectures and lacking:
        rest = ",".join(str(gpu.index) for gpu in chosen if gpu not in lacking)
        raise Failure(
            f"{torch} has no kernels for GPU {lacking[0].index}, a {lacking[0].name} of compute "
            f"capability {lacking[0].capability:.1f}. It was built for "
            f"{', '.join(answer.architectures)}. {_remedy(chosen)}"
            + (f" To use only the other GPUs, add --set train.devices={rest}" if rest else "")
        )
    # With NVIDIA's forward-compatibility package, CUDA starts on a driver that is too old for it.
    if _driver(chosen) < _first_driver(cuda) and not answer.starts_cuda:
        raise Failure(
            f"{torch} was built for CUDA {cuda}, which needs NVIDIA's driver {_first_driver(cuda)} "
            f"or later, and this host has {chosen[0].driver}. {_remedy(chosen)}"
        )


def runs_on(architectures: Sequence[str], capability: float) -> bool:
    """A binary (`sm_80`) runs on later GPUs of its major version, and PTX (`compute_80`) on all
    later ones. With an `a` after the number, either runs on that one architecture."""
    own = round(capability * 10)
    for kind, number, suffix in re.findall(r"(sm|compute)_(\d+)(\w?)", " ".join(architectures)):
        built = int(number)
        is_portable = kind == "compute" and not suffix
        last = built if suffix == "a" else own if is_portable else built // 10 * 10 + 9
        if built <= own <= last:
            return True
    return False


def _remedy(gpus: Sequence[Gpu]) -> str:
    builds = [cuda for cuda in PUBLISHED if _has_kernels(cuda, gpus)]
    if not builds:
        return "No build of PyTorch's own is known to suit them all: see https://pytorch.org."
    cuda = next((each for each in builds if _suits(each, gpus)), builds[0])
    upgrade = f"Upgrade the driver to {_first_driver(cuda)} or later. " * (not _suits(cuda, gpus))
    if upgrade and cuda == cuda_of_torch():
        return upgrade.strip()
    index = f"https://download.pytorch.org/whl/cu{cuda.replace('.', '')}"
    return (
        f"{upgrade}Install the build for CUDA {cuda}: `pip uninstall torch`, and then "
        f"`pip install torch=={torch_version().partition('+')[0]} --index-url {index}`."
    )


def _suits(cuda: str, gpus: Sequence[Gpu]) -> bool:
    return _has_kernels(cuda, gpus) and _driver(gpus) >= _first_driver(cuda)


def _has_kernels(cuda: str, gpus: Sequence[Gpu]) -> bool:
    return all(runs_on(PUBLISHED.get(cuda, ()), gpu.capability) for gpu in gpus)


def _driver(gpus: Sequence[Gpu]) -> int:
    return int((gpus[0].driver or "0").partition(".")[0])


def _first_driver(cuda: str) -> int:
    return _FIRST_DRIVER.get(cuda.partition(".")[0], 0)


@cache
def _ask_torch() -> Answer:
    """In a process of its own. It takes no memory on a GPU, which another run may have filled."""
    # With this variable on, torch would only count the GPUs, and not try to start CUDA.
    environment = os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "0"}
    command = [sys.executable, "-Pc", _QUESTION]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        why = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise Failure(f"torch does not start ({why}). Install it again.")
    return Answer(*json.loads(done.stdout.splitlines()[-1]))
