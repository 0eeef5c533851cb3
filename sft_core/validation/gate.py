"""Whether a candidate may replace its reference, by a paired bootstrap over groups.

Groups are resampled, not rows: the solutions to one question stand or fall together, and counting
them as independent would make every difference look surer than it is.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from sft_core.settings import GateSettings
from sft_core.store.runs import Decision
from sft_core.validation.metrics import correct, is_labelled

_RESAMPLES = 2000

Gain = Callable[[np.ndarray], float]
"""The candidate's gain when each group counts this many times."""


def judge(
    settings: GateSettings, candidate: pd.DataFrame, reference: pd.DataFrame, has_champion: bool
) -> Decision:
    """The two tables hold the same examples in the same order."""
    labelled, groups = is_labelled(candidate), candidate.group.nunique()
    metric = "accuracy" if labelled else "loss_per_byte"
    if groups < max(settings.min_groups, 2):
        reason = (
            f"Inconclusive: there are {groups} held-out groups, and gate.min_groups asks for "
            f"{max(settings.min_groups, 2)}. Add data, or raise data.holdout."
        )
        return Decision(promoted=False, reason=reason, metric=metric, groups=groups)

    gain_of = (_accuracy_gain if labelled else _loss_gain)(candidate, reference)
    random = np.random.RandomState(0)
    draws = (
        np.bincount(random.randint(groups, size=groups), minlength=groups)
        for _ in range(_RESAMPLES)
    )
    bound, upper = np.percentile(list(map(gain_of, draws)), [5, 95]).tolist()
    gain, needed = gain_of(np.ones(groups)), -settings.tolerance if has_champion else 0.0

    show = "{:+.3f}".format if labelled else "{:+.1%}".format
    promoted = bound > needed
    verdict = "Promoted" if promoted else "Worse" if upper < 0 else "Inconclusive"
    reason = (
        f"{verdict}: the gain in {'balanced accuracy' if labelled else 'loss per byte'} over the "
        f"{'champion' if has_champion else 'base model'} is {show(gain)} on {groups:,} groups, "
        f"and its 95% lower bound, {show(bound)}, "
        f"is {'above' if promoted else 'not above'} {show(needed)}."
    )
    if verdict == "Inconclusive" and gain > needed:
        # The distance from the gain to its bound shrinks with the root of the number of groups.
        enough = groups * ((gain - bound) / (gain - needed)) ** 2
        reason += f" About {int(np.ceil(enough / 10)) * 10:,} groups would settle it."
    return Decision(
        promoted=promoted, reason=reason, metric=metric, groups=groups, gain=gain, bound=bound
    )


def _accuracy_gain(candidate: pd.DataFrame, reference: pd.DataFrame) -> Gain:
    difference = correct(candidate).astype(int) - correct(reference).astype(int)
    cells = difference.groupby([candidate.group, candidate.label])
    gained, rows = (
        table.unstack(fill_value=0).to_numpy(float) for table in (cells.sum(), cells.size())
    )

    def gain(times: np.ndarray) -> float:
        by_class, sizes = times @ gained, times @ rows
        return float((by_class[sizes > 0] / sizes[sizes > 0]).mean())

    return gain


def _loss_gain(candidate: pd.DataFrame, reference: pd.DataFrame) -> Gain:
    ours, theirs = (
        scores.groupby("group")[["loss", "bytes"]].sum().to_numpy()
        for scores in (candidate, reference)
    )

    def gain(times: np.ndarray) -> float:
        return float(1 - np.divide(*times @ ours) / np.divide(*times @ theirs))

    return gain
