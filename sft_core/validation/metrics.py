"""From a model's scores, one row for each example, to the figures that describe it."""

import math

import numpy as np
import pandas as pd

from sft_core.store.runs import Metrics


def is_labelled(scores: pd.DataFrame) -> bool:
    return bool((scores.label >= 0).all())


def correct(scores: pd.DataFrame) -> pd.Series:
    return scores.choices.map(np.argmax) == scores.label


def metrics_of(scores: pd.DataFrame) -> Metrics:
    loss = float(scores.loss.sum() / scores.tokens.sum())
    metrics = {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "loss_per_byte": float(scores.loss.sum() / scores.bytes.sum()),
    }
    if is_labelled(scores):
        return {"accuracy": float(correct(scores).groupby(scores.label).mean().mean())} | metrics
    return metrics
