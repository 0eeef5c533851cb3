"""The router's loss of a whole step, taken one micro-batch at a time (see model/routing.py)."""

from collections.abc import Sequence

import torch
import torch.distributed as distributed
from torch import Tensor

from sft_core.model.paths import ModelPath
from sft_core.model.tree import WholeRow
from sft_core.text.token_rows import Tokens
from sft_core.training.batching import Batch


class StepRouting:
    """One rank's passes of a step, each with its share of the router's loss.

    No backward pass can start before the whole step's load is known. So `count` every wave but the
    first, and then `forward` them all in order. A step of one wave costs nothing more.
    """

    def __init__(self, path: ModelPath, batches: Sequence[Batch], filler: Batch) -> None:
        """`batches` has this rank's micro-batch of each wave. An empty one runs `filler`."""
        assert path.router
        self._path, self._router, self._batches, self._filler = path, path.router, batches, filler
        self._load = torch.zeros((), device=path.device)
        # A wave's two passes draw the same dropout and jitter, and so choose the same experts.
        self._seeds = torch.randint(2**32, (len(batches),)).tolist()

    @torch.no_grad()
    def count(self, wave: int) -> None:
        # With one label to a row, the output layer has next to nothing to do.
        rows = [WholeRow(ids, targets[-1:]) for ids, targets in self._batches[wave]]
        self._load = self._load + self._run(wave, rows)[1]

    def forward(self, wave: int) -> tuple[Tensor, Tensor]:
        """The summed loss of the wave's labels, and its share of the router's term."""
        summed, load = self._run(wave, self._batches[wave])
        if wave == 0:
            self._load = self._load + load.detach()
            if distributed.is_initialized():
                distributed.all_reduce(self._load)
        return summed, self._router.coefficient * self._router.loss(load, self._load)

    @property
    def loss(self) -> float:
        """The whole step's, before the coefficient, as transformers' `aux_loss` is."""
        return self._router.loss(self._load, self._load).item()

    def _run(self, wave: int, rows: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
        torch.manual_seed(self._seeds[wave])
        summed, load = self._path.routed(rows or self._filler)
        return summed, load * bool(rows)
