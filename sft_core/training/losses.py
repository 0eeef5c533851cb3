"""What a training minimizes: the cross-entropy of its labels, or DPO's loss on preference pairs.

A step's loss is the mean of its `Term`s. No term is split between micro-batches, so however a step
is split, its gradient is the same.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from sft_core.model.output_layer import Criterion
from sft_core.text.token_rows import TokenRows, Tokens


class Term(NamedTuple):
    sequences: list[Tokens]
    size: int
    """What it counts for in the mean."""
    chosen: int = 0
    """For a pair, how many of the sequences have its chosen answer. The others follow them."""
    reference: float = 0
    """For a pair, the reference's log-likelihood of the chosen answer, less the rejected one's."""


def sequences_of(terms: Sequence[Term]) -> list[Tokens]:
    return [sequence for term in terms for sequence in term.sequences]


class Loss(ABC):
    def __init__(self, rows: TokenRows) -> None:
        self.rows = rows

    @abstractmethod
    def terms(self, example: int) -> list[Term]: ...

    @abstractmethod
    def criterion(self, terms: Sequence[Term]) -> Criterion | None:
        """From the cross-entropy of each of their sequences to the sum of these terms."""

    def prepare(self, model: Any) -> None:  # noqa: B027
        """Make the model ready to be trained on this loss."""


class CrossEntropy(Loss):
    """The mean is over labels."""

    def terms(self, example: int) -> list[Term]:
        return [Term([each], len(each.targets)) for each in self.rows.sequences(example)]

    def criterion(self, terms: Sequence[Term]) -> None:
        return None


class Dpo(Loss):
    """Direct preference optimization (Rafailov et al., 2023). The mean is over pairs."""

    def __init__(self, rows: TokenRows, reference: Path, beta: float) -> None:
        """`reference` has the reference's scores of the pairs, so that model is never loaded."""
        super().__init__(rows)
        scores, self._beta = pd.read_parquet(reference).set_index("id"), beta
        self._reference = -scores.loss - scores.choices.map(sum)

    def terms(self, example: int) -> list[Term]:
        chosen, rejected = self.rows.sequences(example), self.rows.choices(example)
        reference = self._reference.loc[self.rows.examples["id"][example]]
        return [Term(chosen + rejected, 1, len(chosen), float(reference))]

    def criterion(self, terms: Sequence[Term]) -> Criterion:
        def summed(losses: Tensor) -> Tensor:
            by_pair = losses.split([len(term.sequences) for term in terms])
            margins = [
                own[term.chosen :].sum() - own[: term.chosen].sum() - term.reference
                for term, own in zip(terms, by_pair, strict=True)
            ]
            return -logsigmoid(self._beta * torch.stack(margins)).sum()

        return summed

    def prepare(self, model: Any) -> None:
        """The reference was scored without dropout, whose noise would pass for a preference."""
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0
            for name, rate in list(vars(module).items()):
                if name.endswith("dropout") and isinstance(rate, float):
                    setattr(module, name, 0.0)
