"""What this machine can train on, found without the seconds that importing torch takes."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import psutil
import pynvml as nvml

from sft_core.base.errors import Failure
from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe, TrainSettings
from sft_core.config.settings.model import Precision
from sft_core.host.threads import call_within

log = logging.getLogger(__name__)

AMPERE = 8.0
"""The compute capability from which a GPU has bfloat16 and runs FlashAttention."""

_ANSWER_SECONDS = 120
_NO_DEVICES = ("", "-1", "NoDevFiles")  # Slurm sets the last for a job that has no GPU.
_MEND_OR_HIDE = 'See what nvidia-smi says. To use the CPU instead, set CUDA_VISIBLE_DEVICES="".'


@dataclass(frozen=True)
class Gpu:
    index: int
    """As nvidia-smi numbers it. MIG slices, which have no number there, follow the last GPU."""
    uuid: str
    memory: int
    capability: float
    name: str = "GPU"
    slice_of: "Gpu | None" = None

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
    """The GPUs that CUDA_VISIBLE_DEVICES leaves, provided that torch was built for them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if version("torch").endswith("+cpu") or visible in _NO_DEVICES:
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
    """How CUDA_VISIBLE_DEVICES names this host's device: by number, or a MIG slice by its id."""
    return next((gpu.uuid for gpu in gpus() if gpu.index == slot and gpu.slice_of), str(slot))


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
    return nvml.nvmlSystemGetDriverVersion() if gpus() else None


def host_memory() -> int:
    return psutil.virtual_memory().total


def cores() -> int:
    return len(os.sched_getaffinity(0))


def threads_for(processes: int) -> dict[str, str]:
    """The environment under which this many processes share the cores."""
    share = str(max(1, cores() // processes))
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or share}


def precision_for(recipe: Recipe) -> Precision:
    if recipe.model.dtype != "auto":
        return recipe.model.dtype
    if chosen := chosen_gpus(recipe.train):
        return "bfloat16" if all(gpu.capability >= AMPERE for gpu in chosen) else "float16"
    return cpu_precision()


def cpu_precision() -> Precision:
    """Without instructions for it, bfloat16 multiplies several times slower than float32."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return "bfloat16" if flags & {"avx512_bf16", "amx_bf16"} else "float32"


def _ask_driver() -> list[Gpu]:
    """Every usable device. A GPU that is divided into MIG slices can be used only through them."""
    try:
        nvml.nvmlInit()
        cards = nvml.nvmlDeviceGetCount()
    except (nvml.NVMLError_LibraryNotFound, nvml.NVMLError_DriverNotLoaded):
        return []
    except nvml.NVMLError as error:
        raise Failure(f"NVIDIA's driver does not work ({error}). {_MEND_OR_HIDE}") from None
    found, numbers = [], count(cards)  # Slices are numbered after the last GPU.
    for index in range(cards):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
            card = _gpu(handle, index, major + minor / 10)
            slices = _slices(handle)
            found += [_gpu(one, next(numbers), card.capability, card) for one in slices] or [card]
        except nvml.NVMLError as error:
            log.warning("GPU %d cannot be used (%s), and is left out", index, error)
    if cards and not found:
        raise Failure(f"None of this host's GPUs can be used. {_MEND_OR_HIDE}")
    return found


def _gpu(handle: Any, index: int, capability: float, slice_of: Gpu | None = None) -> Gpu:
    memory = 0
    with suppress(nvml.NVMLError):  # In a container, a divided card's own memory is not told.
        memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
    uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
    return Gpu(index, uuid, memory, capability, name, slice_of)


def _slices(handle: Any) -> Iterator[Any]:
    with suppress(nvml.NVMLError):  # Most cards have no MIG.
        for place in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(nvml.NVMLError):  # There is no slice in this place.
                yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, place)
