"""From a model's scores, one row for each example, to the figures that describe it.

The table has the columns `group`, `label` (-1 for none), `choices` (the log-likelihood of each),
`loss`, `tokens` and `bytes`. A new metric is a module with `NAMES` and `measure`, listed here.
"""

import pandas as pd

from sft_core.evaluation.metrics import accuracy, calibration, likelihood, ranking
from sft_core.store.runs import Metrics

FOR_LABELLED_ROWS = (accuracy, ranking, calibration)
FOR_ALL_ROWS = (likelihood,)


def is_labelled(scores: pd.DataFrame) -> bool:
    return bool((scores.label >= 0).all())


def metrics_of(scores: pd.DataFrame) -> Metrics:
    modules = (*FOR_LABELLED_ROWS, *FOR_ALL_ROWS) if is_labelled(scores) else FOR_ALL_ROWS
    measured = (module.measure(scores) for module in modules)
    return {name: float(value) for metrics in measured for name, value in metrics.items()}
