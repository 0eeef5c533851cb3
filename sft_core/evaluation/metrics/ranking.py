"""How well a verdict's confidence orders solutions: within each stratum, and each question."""

import numpy as np
import pandas as pd

from sft_core.evaluation.bounds import balancing_shares, strata_in

NAMES = ("auroc", "best_of_n", "random_pick", "oracle")


def measure(scores: pd.DataFrame) -> dict[str, float]:
    if not is_binary(scores):
        return {}
    # Log-odds, since probabilities near 1 round to a tie.
    rows = scores.assign(odds=[yes - no for no, yes in scores.choices])
    return _auroc(rows) | _best_of_n(rows[rows.duplicated("question", keep=False)])


def is_binary(scores: pd.DataFrame) -> bool:
    return all(len(each) == 2 for each in scores.choices)


def _auroc(rows: pd.DataFrame) -> dict[str, float]:
    if rows.label.nunique() < 2:
        return {}
    shares, is_right, strata = balancing_shares(rows), rows.label == 1, strata_in(rows)
    wrong_below = rows.odds.groupby(strata).rank() - rows.odds.groupby([strata, is_right]).rank()
    wins = wrong_below / (~is_right).groupby(strata).transform("sum").clip(lower=1)
    return {"auroc": round(np.average(wins[is_right], weights=shares[is_right]), 12)}


def _best_of_n(rows: pd.DataFrame) -> dict[str, float]:
    """The share of questions whose picked solution is right. A tie is a random pick among those."""
    if rows.empty:
        return {}
    best = rows[rows.odds == rows.groupby("question").odds.transform("max")]
    return {
        "best_of_n": best.groupby("question").label.mean().mean(),
        "random_pick": rows.groupby("question").label.mean().mean(),
        "oracle": rows.groupby("question").label.max().mean(),
    }
