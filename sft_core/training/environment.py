"""The software and hardware of a training. Another of either may give other weights."""

import platform
import re
from pathlib import Path

from sft_core.base.versions import installed_versions
from sft_core.host.hardware import driver_version, threads_for
from sft_core.model.spec import Runtime
from sft_core.store.outputs import LIBRARIES

_ALSO = ("accelerate", "bitsandbytes", "numpy")


def environment_of(runtime: Runtime) -> dict[str, str]:
    """Of this host, even where the training has several."""
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    found = {
        "python": platform.python_version(),
        **installed_versions(*LIBRARIES, *_ALSO),
        "processor": processor[1] if processor else platform.machine(),
        "device": runtime.device.name,
        "hosts": str(len(runtime.nodes)),
    }
    if runtime.cuda:
        return found | {"driver": str(driver_version())} | installed_versions("liger-kernel")
    return found | {"threads": threads_for(runtime.nodes[0].processes)["OMP_NUM_THREADS"]}
