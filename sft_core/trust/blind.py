"""The blind baseline: what a model gets right that never reads a solution.

Wrong solutions tend to be longer, and to come from harder questions and weaker generators. A
verifier that has learned only that looks better than chance, and rewards a policy for being brief.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from sft_core.base.digests import source_version
from sft_core.base.frozen import Frozen
from sft_core.data.example import Example
from sft_core.data.tables import JUNK, NO_LABEL, rows_with
from sft_core.metrics.bounds import Estimate, balancing_shares, folds_by_group
from sft_core.metrics.classification import accuracy_gain, balanced_accuracy
from sft_core.store import Do, Figures, Part, Work
from sft_core.store.runs import Metrics

_PICKS = "picks.parquet"
ORIGINS = ["member", "generator", "stratum"]
_LENGTHS = ["characters", "words", "lines", "of_question"]
_MOST_ROWS = 20_000
_MOST_ORIGINS = 64
_FOLDS = 5


def against_blind(scores: pd.DataFrame, rows: Part, training: Part | None, do: Do) -> Metrics:
    """A model's lead over the baseline, by the test with which the gate compares two models.

    `scores` are of some of the `rows`. Without `training` rows, each fifth of the groups gets a
    baseline that is fitted on the others.
    """
    sources = ("trust/blind.py", "metrics/bounds.py", "data/**/*.py")
    version = source_version(sources, ("scikit-learn", "pandas"))
    inputs = {"rows": rows} | ({"training": training} if training else {})
    output = do(Work("blind", version, _pick, Frozen(), inputs))
    picks = pd.read_parquet(output.folder / _PICKS).set_index("id").pick
    if scores.label.nunique() < 2 or not scores.index.isin(picks.index).all():
        return {}
    blind = scores.assign(predicted_label=picks)
    lead = lead_in("blind_gain", accuracy_gain(scores, blind))
    return {"blind_accuracy": balanced_accuracy(blind), **lead}


def lead_in(name: str, gain: Estimate) -> Metrics:
    low, high = gain.interval(least=-1)
    return {name: round(gain.value, 12) + 0.0, f"{name}_low": low, f"{name}_high": high}


def blind_picks(
    fit_and_pick: Callable[[pd.DataFrame, pd.DataFrame], pd.Series | None],
    asked: pd.DataFrame,
    known: pd.DataFrame | None,
) -> pd.Series:
    """For the `asked` rows, as far as there are others to fit on."""
    parts = [(known, asked)]
    if known is None:
        folds = folds_by_group(asked.group, _FOLDS)
        parts = [(asked[folds != n][:_MOST_ROWS], asked[folds == n]) for n in np.unique(folds)]
    picks = (fit_and_pick(*each) for each in parts if len(asked))
    nothing = pd.Series(index=asked.index[:0], dtype=int)
    return pd.concat([nothing, *(each for each in picks if each is not None)])


def fitted(
    known: pd.DataFrame, lengths: list[str], labels: pd.Series, weights: np.ndarray
) -> Callable[[pd.DataFrame], np.ndarray]:
    """From rows to the probability of each label, by their `lengths` and their origins.

    Small trees do as well as a logistic regression on real solutions, and also find a sharp limit,
    or a length that means one thing for each generator."""
    # These take a second to import, which a cached night does not spend.
    from sklearn.ensemble import HistGradientBoostingClassifier
    from threadpoolctl import threadpool_limits

    def inputs(rows: pd.DataFrame) -> pd.DataFrame:
        commonest = {name: known[name].value_counts().index[:_MOST_ORIGINS] for name in ORIGINS}
        codes = {name: values.get_indexer(rows[name]) for name, values in commonest.items()}
        return rows[lengths].assign(**codes)  # The trees take -1 for a missing category.

    trees = HistGradientBoostingClassifier(
        max_iter=50,
        max_depth=3,
        min_samples_leaf=5,
        categorical_features=ORIGINS,
        early_stopping=False,
        random_state=0,
    )
    with threadpool_limits(1, "openmp"):  # On so few columns, more threads only wait.
        trees.fit(inputs(known), labels, weights)

    def chances(rows: pd.DataFrame) -> np.ndarray:
        with threadpool_limits(1, "openmp"):
            return trees.predict_proba(inputs(rows))

    return chances


def _pick(_settings: Frozen, output: Path, rows: Path, training: Path | None = None) -> Figures:
    known = _features(training, _MOST_ROWS) if training else None
    picks = blind_picks(_fit_and_pick, _features(rows), known)
    picks.rename("pick").reset_index().to_parquet(output / _PICKS)
    return {"rows": len(picks)}


def _fit_and_pick(known: pd.DataFrame, asked: pd.DataFrame) -> pd.Series | None:
    if len(labels := np.unique(known.label)) < 2:
        return None
    chances = fitted(known, _LENGTHS, known.label, len(known) * balancing_shares(known))
    return pd.Series(labels[chances(asked).argmax(axis=1)], asked.index)


def _features(table: Path, most: int | None = None) -> pd.DataFrame:
    """Of the rows with a label, but not those of `data.junk`, which would pass for short ones."""
    keys = pd.read_parquet(table, columns=["id", "group", "label", *ORIGINS])
    keys = keys[(keys.label != NO_LABEL) & (keys.generator != JUNK)].set_index("id")
    keys = keys.sort_index()[:most]
    found = {row.id: _lengths(row.example) for row in rows_with(table, keys.index.tolist())}
    lengths = pd.DataFrame([found[each] for each in keys.index.tolist()], keys.index, _LENGTHS)
    return pd.concat([keys, lengths], axis=1)


def _lengths(example: Example) -> tuple[int, int, int, int]:
    """In a ready-made prompt, all but the question counts as the solution. The words that every
    prompt has only add a constant."""
    question = example.question()
    if example.kind == "graded":
        text = example.fields["solution"]
    else:
        text = example.messages[-2]["content"].replace(question, "", 1)
    return len(text), len(text.split()), text.count("\n"), len(question)
