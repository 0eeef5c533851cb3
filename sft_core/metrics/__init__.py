"""From a model's *scores*, a table with a row for each example, to the figures that describe it.

| Column | Has |
| --- | --- |
| `group`, `question`, `stratum` | Which rows belong together |
| `label` | The true choice, or -1 for a row that has none |
| `loss`, `tokens`, `bytes` | The summed loss of the row's own answer, and that answer's size |
| `choices` | The log-likelihood of each choice |
| `predicted_FIELD` | Each field of the prediction that the objective makes of those |
| `answer`, `copies` | For solutions that can vote: their final answer, and how often they occur |
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import pandas as pd

from sft_core.metrics.bounds import Estimate


class MetricSet(NamedTuple):
    """Metrics that are worked out together. An objective lists those that it reports."""

    measure: Callable[[pd.DataFrame], Mapping[str, float]]
    """It leaves out a metric that these rows cannot give."""
    names: tuple[str, ...]
    """All that it may give, to check a limit's name by. `NAME_0` stands for one of each label."""
    titles: Mapping[str, str] = {}
    """What a report calls a metric, where its name will not do."""


def _likelihood(scores: pd.DataFrame) -> dict[str, float]:
    """The loss is a mean over tokens, and not over rows or batches."""
    loss = scores.loss.sum() / scores.tokens.sum()
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "loss_per_byte": scores.loss.sum() / scores.bytes.sum(),
    }


LIKELIHOOD = MetricSet(_likelihood, ("loss", "perplexity", "loss_per_byte"))


def _pass_rate(problems: pd.DataFrame) -> dict[str, float]:
    """Its table is not of scores: it has each held-out problem's `group` and `pass_rate`."""
    low, high = Estimate.of_mean(problems.group, problems.pass_rate, least=0).interval(least=0)
    return {"pass_rate": problems.pass_rate.mean(), "pass_rate_low": low, "pass_rate_high": high}


PASS_RATE = MetricSet(
    _pass_rate,
    ("pass_rate", "pass_rate_low", "pass_rate_high"),
    {"pass_rate": "Pass rate on held-out problems"},
)
