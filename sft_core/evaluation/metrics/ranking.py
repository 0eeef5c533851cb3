"""How well a verdict's confidence orders solutions: over all rows, and within each question."""

import pandas as pd

NAMES = ("auroc", "best_of_n", "random_pick", "oracle")


def measure(scores: pd.DataFrame) -> dict[str, float]:
    if not is_binary(scores):
        return {}
    # Log-odds, since probabilities near 1 round to a tie.
    rows = scores[["group", "label"]].assign(odds=[yes - no for no, yes in scores.choices])
    return _auroc(rows) | _best_of_n(rows[rows.duplicated("group", keep=False)])


def is_binary(scores: pd.DataFrame) -> bool:
    return all(len(each) == 2 for each in scores.choices)


def _auroc(rows: pd.DataFrame) -> dict[str, float]:
    right, wrong = (rows.label == 1).sum(), (rows.label == 0).sum()
    if not (right and wrong):
        return {}
    wins = rows.odds.rank()[rows.label == 1].sum() - right * (right + 1) / 2
    return {"auroc": wins / (right * wrong)}


def _best_of_n(rows: pd.DataFrame) -> dict[str, float]:
    """The share of questions whose picked solution is right. A tie is a random pick among those."""
    if rows.empty:
        return {}
    best = rows[rows.odds == rows.groupby("group").odds.transform("max")]
    return {
        "best_of_n": best.groupby("group").label.mean().mean(),
        "random_pick": rows.groupby("group").label.mean().mean(),
        "oracle": rows.groupby("group").label.max().mean(),
    }
