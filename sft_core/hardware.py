"""What this machine can train on, found without the seconds that importing torch takes."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

from sft_core.settings import Precision, Recipe


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    memory: int
    capability: float


@cache
def gpus() -> tuple[Gpu, ...]:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves, provided that torch was built for them."""
    if version("torch").endswith("+cpu") or not shutil.which("nvidia-smi"):
        return ()
    query = ["--query-gpu=index,uuid,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    answer = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, check=False)
    lines = answer.stdout.splitlines() if answer.returncode == 0 else []
    found = [
        Gpu(int(index), uuid, int(mib) << 20 if mib.isdigit() else 0, float(capability))
        for index, uuid, mib, capability in (line.split(", ") for line in lines)
    ]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return tuple(found)
    names = [name.strip() for name in visible.split(",") if name.strip()]
    return tuple(
        gpu
        for name in names
        for gpu in found
        if name == str(gpu.index) or gpu.uuid.startswith(name)
    )


def cores() -> int:
    return len(os.sched_getaffinity(0))


def threads_for(processes: int) -> dict[str, str]:
    """The environment under which this many processes share the cores."""
    share = str(max(1, cores() // processes))
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or share}


def precision_for(recipe: Recipe) -> Precision:
    if recipe.model.dtype != "auto":
        return recipe.model.dtype
    if gpus():
        return "bfloat16" if all(gpu.capability >= 8 for gpu in gpus()) else "float16"
    return cpu_precision()


def cpu_precision() -> Precision:
    """Without instructions for it, bfloat16 multiplies several times slower than float32."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return "bfloat16" if flags & {"avx512_bf16", "amx_bf16"} else "float32"
