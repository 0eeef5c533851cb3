"""From a model's scores, one row for each example, to the figures that describe it.

The table has the columns `group`, `question`, `stratum`, `label` (-1 for none), `choices` (the
log-likelihood of each), `loss`, `tokens` and `bytes`. Solutions that can vote also have `answer`
and `copies`.

A new metric is a module with `NAMES` and `measure`, listed here.
"""

import pandas as pd

from sft_core.metrics import classification, likelihood, voting
from sft_core.metrics.bounds import balancing_shares
from sft_core.store.runs import Metrics

FOR_LABELLED_ROWS = (classification, voting)
FOR_ALL_ROWS = (likelihood,)
PLAIN = "plain"
"""In a mix of rows with and without labels, the metrics of the latter have this prefix."""


def is_labelled(scores: pd.DataFrame) -> bool:
    return bool((scores.label >= 0).all())


def judged_rows(scores: pd.DataFrame) -> pd.DataFrame:
    """The rows that the gate judges on: those with a label, if there are any."""
    has_label = scores.label >= 0
    return scores[has_label] if has_label.any() else scores


def compared_rows(scores: pd.DataFrame) -> pd.DataFrame:
    """The rows that count towards a gain: not those of a stratum with one label, beside others."""
    has_strata = "stratum" in scores and scores.stratum.nunique() > 1
    return scores[balancing_shares(scores) > 0] if has_strata else scores


def metrics_of(scores: pd.DataFrame) -> Metrics:
    if len(judged := judged_rows(scores)) < len(scores):
        plain = metrics_of(scores[scores.label < 0])
        return metrics_of(judged) | {f"{PLAIN}.{name}": value for name, value in plain.items()}
    modules = (*FOR_LABELLED_ROWS, *FOR_ALL_ROWS) if is_labelled(scores) else FOR_ALL_ROWS
    measured = (module.measure(scores) for module in modules)
    return {name: float(value) for metrics in measured for name, value in metrics.items()}
