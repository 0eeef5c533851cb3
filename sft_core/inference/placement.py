"""How many devices a finished model takes for inference. Importable without torch."""

import json
import math
from pathlib import Path

from safetensors import safe_open

from sft_core.host.hardware import host_memory
from sft_core.model.spec import DeviceMap, ModelSpec, bytes_of_weights

SPREAD_OUT = "The model does not fit on one device, so it is spread over GPUs, RAM and disk"

# The rest of a device is for activations and for the keys and values of generation.
_FOR_WEIGHTS = 0.8
# Of the CPU's memory, for the weights that the GPUs cannot hold.
_FOR_OFFLOAD = 0.6


def place(model: ModelSpec, most: int) -> tuple[int, DeviceMap | None]:
    """How many devices one replica takes, up to `most`, and how it is split if it does not fit on
    one. What the devices cannot hold is offloaded to the CPU, and then to disk."""
    room = round(model.runtime.device.memory * _FOR_WEIGHTS)
    count = _parameters(model.weights)
    size = bytes_of_weights(count, count, model.numerics)
    if model.adapter:
        size += sum(file.stat().st_size for file in model.adapter.glob("*.safetensors"))
    # Quantized weights cannot be offloaded, and were trained whole on one device.
    if size <= room or not room or model.numerics.quantize:
        return 1, None
    devices = min(most, math.ceil(size / room))
    if not model.runtime.cuda:
        return devices, DeviceMap(gpus=(), cpu=room * devices)
    offloaded = round(host_memory() * _FOR_OFFLOAD / (most // devices))
    return devices, DeviceMap(gpus=(room,) * devices, cpu=offloaded)


def _parameters(folder: Path) -> int:
    count = 0
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "numpy") as tensors:
            names = tensors.keys()
            count += sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)
    config = json.loads((folder / "config.json").read_bytes())
    width = 4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2
    return count or sum(file.stat().st_size for file in folder.glob("*.bin")) // width
