"""The loss, as a mean over tokens and not over rows or batches."""

import math

import pandas as pd

NAMES = ("loss", "perplexity", "loss_per_byte")


def measure(scores: pd.DataFrame) -> dict[str, float]:
    loss = scores.loss.sum() / scores.tokens.sum()
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "loss_per_byte": scores.loss.sum() / scores.bytes.sum(),
    }
