"""What this machine can train on, found without the seconds that importing torch takes."""

import logging
import os
import re
import runpy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import distribution, version
from itertools import count
from pathlib import Path
from typing import Any

import psutil
import pynvml as nvml

from sft_core.base.errors import Failure
from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe, TrainSettings
from sft_core.config.settings.model import Precision
from sft_core.host.watchdog import call_within

log = logging.getLogger(__name__)

AMPERE = 8.0
"""The compute capability from which a GPU has bfloat16 and runs FlashAttention."""

USE_THE_CPU = 'To use the CPU instead, set CUDA_VISIBLE_DEVICES="".'

_ANSWER_SECONDS = 120
_NO_DEVICES = ("", "-1", "NoDevFiles")  # Slurm sets the last for a job that has no GPU.
_MEND_OR_HIDE = f"See what nvidia-smi says. {USE_THE_CPU}"
# What a working card may answer. In a container, a divided card's own memory is not told.
_NOT_TOLD = (
    nvml.NVMLError_NotSupported,
    nvml.NVMLError_FunctionNotFound,
    nvml.NVMLError_NoPermission,
)


@dataclass(frozen=True)
class Gpu:
    index: int
    """As nvidia-smi numbers it. MIG slices, which have no number there, follow the last GPU."""
    uuid: str
    memory: int
    capability: float
    name: str = "GPU"
    slice_of: "Gpu | None" = None
    driver: str | None = None
    """The version of NVIDIA's driver."""
    is_renumbered: bool = False
    """Whether CUDA may give it another number, as it does not count a GPU that it cannot open."""

    def answers_to(self, name: str) -> bool:
        """Whether this entry of CUDA_VISIBLE_DEVICES names it. A GPU stands for its first slice."""
        whole = self.slice_of or self
        return name == str(whole.index) or any(e.uuid.startswith(name) for e in (self, whole))


class Device(Frozen):
    """What one process computes on."""

    name: str
    memory: int
    """Its bytes; of a CPU's, this process's share. 0 where the driver does not tell."""
    capability: float | None = None
    """None for a CPU."""


@cache
def gpus() -> tuple[Gpu, ...]:
    """The visible GPUs, provided that torch was built with CUDA."""
    return visible_gpus() if cuda_of_torch() else ()


def torch_version() -> str:
    return version("torch")


def cuda_of_torch() -> str | None:
    """The version of CUDA that the installed torch was built with, if any."""
    if label := re.search(r"\+cu(\d+)(\d)$", torch_version()):
        return f"{label[1]}.{label[2]}"
    # The versions of PyPI's and conda's builds have no such label.
    return runpy.run_path(str(distribution("torch").locate_file("torch/version.py")))["cuda"]


def visible_gpus() -> tuple[Gpu, ...]:
    """The driver's working GPUs that CUDA_VISIBLE_DEVICES leaves."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in _NO_DEVICES:
        return ()
    try:
        found = call_within(_ANSWER_SECONDS, _ask_driver)
    except TimeoutError:
        raise Failure("NVIDIA's driver does not answer. It, or a GPU, has hung.") from None
    if visible is None:
        return tuple(found)
    names = filter(None, map(str.strip, visible.split(",")))
    named = (next((gpu for gpu in found if gpu.answers_to(name)), None) for name in names)
    usable = tuple(dict.fromkeys(filter(None, named)))
    if found and not usable:
        raise Failure(f"CUDA_VISIBLE_DEVICES={visible} names no usable GPU. {_MEND_OR_HIDE}")
    return usable


def chosen_gpus(train: TrainSettings) -> tuple[Gpu, ...]:
    """The GPUs that a run may be given. Only these decide its precision and its memory budget."""
    if named := tuple(gpu for gpu in gpus() if gpu.index in (train.devices or ())):
        return named
    pool = tuple(gpu for gpu in gpus() if not gpu.slice_of) or gpus()
    if not pool or not train.processes or train.hostfile:
        return pool
    least = sorted((gpu.memory for gpu in pool), reverse=True)[: train.processes][-1]
    # Two cards of one kind may differ by what error correction takes.
    return tuple(gpu for gpu in pool if gpu.memory >= 0.85 * least)


def weakest_device(train: TrainSettings, processes: int) -> Device:
    """The least memory and capability that any of this many processes on this host will get."""
    if not (chosen := chosen_gpus(train)):
        return Device(name="CPU", memory=host_memory() // processes)
    smallest = min(chosen, key=lambda gpu: gpu.memory)
    capability = min(gpu.capability for gpu in chosen)
    return Device(name=smallest.name, memory=smallest.memory, capability=capability)


def cuda_name(slot: int) -> str:
    """How CUDA_VISIBLE_DEVICES names this host's device: by its id, where a number would not do."""
    ids = {gpu.index: gpu.uuid for gpu in gpus() if gpu.slice_of or gpu.is_renumbered}
    return ids.get(slot, str(slot))


def visible_gpus_env(slots: list[int]) -> dict[str, str]:
    """The environment of a process that may use just these GPUs."""
    names = ",".join(map(cuda_name, slots))
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": names}


def accelerator_env(cuda: bool) -> dict[str, str]:
    """What DeepSpeed and torch read as they are imported for a training."""
    if not cuda:
        return {"DS_ACCELERATOR": "cpu"}
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # As nvidia-smi numbers them.
        # Every tree has a size of its own, which would fragment a pool of fixed blocks.
        "PYTORCH_ALLOC_CONF": os.environ.get("PYTORCH_ALLOC_CONF", "expandable_segments:True"),
    }


def driver_version() -> str | None:
    return gpus()[0].driver if gpus() else None


def host_memory() -> int:
    return psutil.virtual_memory().total


def cores() -> int:
    return len(os.sched_getaffinity(0))


def threads_for(processes: int) -> dict[str, str]:
    """The environment under which this many processes share the cores."""
    share = str(max(1, cores() // processes))
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or share}


def precision_for(recipe: Recipe) -> Precision:
    dtype = recipe.model.dtype
    if dtype not in ("auto", "float16_on_gpu"):
        return dtype
    if not (chosen := chosen_gpus(recipe.train)):
        return cpu_precision()
    has_bfloat16 = all(gpu.capability >= AMPERE for gpu in chosen)
    return "bfloat16" if dtype == "auto" and has_bfloat16 else "float16"


def cpu_precision() -> Precision:
    """Without instructions for it, bfloat16 multiplies several times slower than float32."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return "bfloat16" if flags & {"avx512_bf16", "amx_bf16"} else "float32"


def _ask_driver() -> list[Gpu]:
    """Every usable device. A GPU that is divided into MIG slices can be used only through them."""
    try:
        nvml.nvmlInit()
        cards, driver = nvml.nvmlDeviceGetCount(), nvml.nvmlSystemGetDriverVersion()
    except (nvml.NVMLError_LibraryNotFound, nvml.NVMLError_DriverNotLoaded):
        return []
    except nvml.NVMLError as error:
        raise Failure(f"NVIDIA's driver does not work ({error}). {_MEND_OR_HIDE}") from None
    found: list[Gpu] = []
    numbers, has_gap = count(cards), False  # Slices are numbered after the last GPU.
    for index in range(cards):
        try:
            devices = _devices_of(index, numbers)
            fault = "it is in MIG mode, and has no slice that may be used"
        except nvml.NVMLError as error:
            devices, fault = [], str(error)
        if not devices:
            log.warning("GPU %d cannot be used (%s), and is left out", index, fault)
        found += [replace(each, driver=driver, is_renumbered=has_gap) for each in devices]
        has_gap |= not devices
    if cards and not found:
        raise Failure(f"None of this host's GPUs can be used. {_MEND_OR_HIDE}")
    return found


def _devices_of(index: int, numbers: Iterator[int]) -> list[Gpu]:
    """The card itself, or its MIG slices, which take the next of these numbers."""
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    card, slices = _gpu(handle, index, major + minor / 10), []
    with suppress(*_NOT_TOLD):  # Most cards have no MIG.
        for place in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            # There may be no slice in this place, or one that is another user's.
            with suppress(nvml.NVMLError_NotFound, nvml.NVMLError_InvalidArgument, *_NOT_TOLD):
                own = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, place)
                slices.append(_gpu(own, next(numbers), card.capability, card))
        if nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            return slices
    return slices or [card]


def _gpu(handle: Any, index: int, capability: float, slice_of: Gpu | None = None) -> Gpu:
    memory = 0
    with suppress(*_NOT_TOLD):
        memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
    uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
    return Gpu(index, uuid, memory, capability, name, slice_of)
