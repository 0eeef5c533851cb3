"""How far apart two saved models are. It reads a tensor at a time."""

from pathlib import Path

import torch
from safetensors import safe_open

from sft_core.store.models import WEIGHT_FILES


def distance(first: Path, second: Path) -> dict[str, float | None]:
    """Sizes are over the tensors that both have in one shape, and None if there are none."""
    ours, theirs = _files(first), _files(second)
    differing, largest, squares = len(ours.keys() ^ theirs.keys()), [], torch.zeros(2).double()
    for name in ours.keys() & theirs.keys():
        own, other = (_read(files[name], name) for files in (ours, theirs))
        differing += not torch.equal(own, other)
        if own.shape == other.shape:
            largest.append(float((own - other).abs().max()))
            squares += torch.stack([(own - other).square().sum(), own.square().sum()])
    return {
        "tensors": len(ours | theirs),
        "differing": differing,
        "largest": max(largest, default=None),
        "relative": float((squares[0] / squares[1]).sqrt()) if squares[1] else None,
    }


def _files(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in folder.glob(WEIGHT_FILES):
        with safe_open(file, "pt") as tensors:
            found |= dict.fromkeys(tensors.keys(), file)
    return found


def _read(file: Path, name: str) -> torch.Tensor:
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(name).float()
