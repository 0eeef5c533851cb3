"""The grade step's figures, from each sample's outcome and length."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sft_core.config.settings.data import GraderKind, Keep
from sft_core.grading.grader import OUTCOMES, Agreement, Outcome
from sft_core.metrics.classification import auroc
from sft_core.store import Stats

_PASS_RATES = ("none right", "up to 25%", "up to 50%", "up to 75%", "below 100%", "all right")
_LABELLED: tuple[Outcome, ...] = ("right", "wrong")


class LengthSpread(Stats):
    p10: int
    median: int
    p90: int
    mean: float


class Shortcuts(Stats):
    """The AUROC of a verifier that saw only a solution's length, or only its generator. Nothing is
    set if the solutions to train on lack a label."""

    length: float = 0.5
    generator: float = 0.5
    rarer_label: int = 0
    """How many solutions have it."""


class GradeStats(Stats):
    problems: int
    mixed_problems: int
    """Those with both a right and a wrong solution."""
    samples: int
    right: int
    wrong: int
    cut_off: int
    no_answer: int
    ungradable: int
    by_generator: dict[str, dict[Outcome, int]]
    pass_rates: dict[str, int]
    """How many problems are in each range."""
    tokens: dict[str, LengthSpread]
    """Of the right solutions, and of the wrong ones."""
    shortcuts: Shortcuts
    grader: GraderKind = "answer"
    pairs: int | None = None
    """With `keep: pairs`."""
    agreement: dict[str, Agreement] = {}
    """A judge's, with the data's `answers` and with its `labels`."""

    def count(self, outcome: Outcome) -> int:
        return getattr(self, outcome)


class GradedSamples(NamedTuple):
    """Its arrays are indexed by problem, generator and sample."""

    generators: tuple[str, ...]
    outcomes: NDArray[np.int8]
    """Each is an index of `OUTCOMES`."""
    tokens: NDArray[np.int32]

    def are(self, outcome: Outcome) -> NDArray[np.bool_]:
        return self.outcomes == OUTCOMES.index(outcome)

    def share(self, outcome: Outcome) -> NDArray[np.float64]:
        """Of each problem's samples."""
        return self.are(outcome).mean(axis=(1, 2))

    def stats(self, keep: Keep) -> GradeStats:
        rates = self.share("right")
        is_mixed = (rates > 0) & (self.share("wrong") > 0)
        ranges = np.where(rates == 1, len(_PASS_RATES) - 1, np.ceil(4 * rates).astype(int))
        counts = {each: self.are(each).sum(axis=(0, 2)) for each in OUTCOMES}
        lengths = {each: self.tokens[self.are(each)] for each in _LABELLED}
        totals: dict[str, Any] = {each: int(counts[each].sum()) for each in OUTCOMES}
        return GradeStats(
            problems=len(rates),
            mixed_problems=int(is_mixed.sum()),
            samples=self.outcomes.size,
            **totals,
            by_generator={
                name: {each: int(counts[each][index]) for each in OUTCOMES}
                for index, name in enumerate(self.generators)
            },
            pass_rates={name: int((ranges == at).sum()) for at, name in enumerate(_PASS_RATES)},
            tokens={name: _spread(each) for name, each in lengths.items() if len(each)},
            shortcuts=self._shortcuts((is_mixed & (keep in ("mixed", "pairs"))) | (keep == "all")),
        )

    def _shortcuts(self, is_trained: NDArray[np.bool_]) -> Shortcuts:
        right, wrong = (self.are(each) & is_trained[:, None, None] for each in _LABELLED)
        if not (right.any() and wrong.any()):
            return Shortcuts()
        rates = right.sum(axis=(0, 2)) / np.maximum((right | wrong).sum(axis=(0, 2)), 1)
        return Shortcuts(
            length=_auroc(self.tokens, right, wrong),
            generator=_auroc(np.broadcast_to(rates[:, None], right.shape), right, wrong),
            rarer_label=int(min(right.sum(), wrong.sum())),
        )


def _auroc(values: NDArray, right: NDArray[np.bool_], wrong: NDArray[np.bool_]) -> float:
    distinct, places = np.unique(values.ravel(), return_inverse=True)
    return auroc(distinct, np.bincount(places, right.ravel()), np.bincount(places, wrong.ravel()))


def _spread(lengths: NDArray[np.int32]) -> LengthSpread:
    p10, median, p90 = np.quantile(lengths, [0.1, 0.5, 0.9], method="inverted_cdf").tolist()
    return LengthSpread(p10=p10, median=median, p90=p90, mean=float(lengths.mean()))
