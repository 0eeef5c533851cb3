"""Tables of scores, as validation would have them."""

import numpy as np
import pandas as pd

from sft_core.evaluation.paired import ScoreTables
from sft_core.objectives import objective_for_table


def predicted(table):
    return ScoreTables.of(None, table, {}).ours


def metrics_of(table):
    return ScoreTables.of(None, table, {}).metrics


def picking(rows, picks):
    """With the one prediction that the gate reads, which a simulation need not make row by row."""
    picks = np.asarray(picks, int)
    return rows.assign(choices=list(np.eye(2)[picks]), predicted_label=picks)


def beside(ours, references):
    """Of tables that have their predictions."""
    return ScoreTables(objective_for_table(None, ours), ours, references)


def verdicts(right, rows_per_group=1):
    labels = (np.arange(len(right)) % 3 == 0).astype(int)
    rows = pd.DataFrame({"group": np.arange(len(right)), "label": labels})
    table = picking(rows, np.where(right, labels, 1 - labels))
    return pd.concat([table] * rows_per_group, ignore_index=True).assign(
        question=lambda rows: rows.group, stratum=0, loss=1.0, tokens=1, bytes=1
    )


def texts(losses, tokens=10):
    return pd.DataFrame(
        {"group": range(len(losses)), "label": -1, "loss": losses, "tokens": tokens, "bytes": 40}
    )


def noisy(seed, rows=400, classes=2):
    """A model that is right more often than not, with ties among its scores."""
    random = np.random.RandomState(seed)
    labels = random.choice(classes, rows, p=random.dirichlet([8] * classes))
    choices = (random.randn(rows, classes) + np.eye(classes)[labels] - 5).round(1)
    table = {"group": random.randint(rows // 3, size=rows), "label": labels}
    table |= {"question": table["group"], "stratum": 0}
    return pd.DataFrame(table).assign(choices=list(choices), loss=1.0, tokens=1, bytes=1)
