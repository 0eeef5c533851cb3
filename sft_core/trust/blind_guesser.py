"""The blind baseline of a step verifier: it names a first wrong step, and never reads one.

First errors tend to come early, in long steps and in long solutions. ProcessBench's F1 rewards a
guess from that alone with about 0.2, and with far more if the data was made carelessly.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from sft_core.base.digests import source_version
from sft_core.base.first_error import CLEAN, UNKNOWN
from sft_core.base.frozen import Frozen
from sft_core.data.tables import JUNK, rows_with
from sft_core.metrics.first_error import f1_gain, first_error_f1, has_f1
from sft_core.store import Do, Figures, Part, Work
from sft_core.store.runs import Metrics
from sft_core.trust.blind import ORIGINS, blind_picks, fitted, lead_in

_GUESSES = "guesses.parquet"
_FEATURES = ["place", "steps", "from_the_end", "characters", "words", "in_all", "of_question"]
_MOST_ROWS = 5_000
_THRESHOLDS = np.linspace(0.02, 0.98, 49)


def against_guesser(scores: pd.DataFrame, rows: Part, training: Part | None, do: Do) -> Metrics:
    """As `against_blind`, for scores with a `predicted_first_error`."""
    if not has_f1(scores):
        return {}
    sources = ("trust/blind*.py", "metrics/*.py", "data/**/*.py")
    version = source_version(sources, ("scikit-learn", "pandas"))
    inputs = {"rows": rows} | ({"training": training} if training else {})
    output = do(Work("guess", version, _guess, Frozen(), inputs))
    guesses = pd.read_parquet(output.folder / _GUESSES).set_index("id").guess
    if not scores.index.isin(guesses.index).all():
        return {}
    blind = scores.assign(predicted_first_error=guesses)
    lead = lead_in("blind_f1_gain", f1_gain(scores, blind))
    return {"blind_first_error_f1": first_error_f1(blind), **lead}


def _guess(_settings: Frozen, output: Path, rows: Path, training: Path | None = None) -> Figures:
    known = _steps_of(training, _MOST_ROWS) if training else None
    guesses = blind_picks(_fit_and_guess, _steps_of(rows), known)
    guesses.rename("guess").rename_axis("id").reset_index().to_parquet(output / _GUESSES)
    return {"rows": len(guesses)}


def _fit_and_guess(known: pd.DataFrame, asked: pd.DataFrame) -> pd.Series | None:
    """Its guess is the step that is likeliest to be the first wrong one, if it is likely enough to
    give the best F1 on the known rows."""
    rows = known[known.place == 0].first_error
    if (rows == CLEAN).nunique() < 2:
        return None
    is_error = known.place == known.first_error
    trees = fitted(known, _FEATURES, is_error, np.ones(len(known)))

    def likeliest(steps: pd.DataFrame) -> pd.DataFrame:
        # Ties are broken by the row's id, so that a threshold can fall among them.
        chances = trees(steps)[:, 1] + steps.index.to_numpy() / 2**64 * 1e-9
        ranked = steps[["place"]].assign(chance=chances).sort_values("chance", kind="stable")
        return ranked.groupby(level=0).last()

    def guesses(best: pd.DataFrame, threshold: float) -> pd.Series:
        return best.place.where(best.chance > threshold, CLEAN)

    def f1(best: pd.DataFrame, threshold: float) -> float:
        guessed = {"first_error": rows, "predicted_first_error": guesses(best, threshold)}
        return first_error_f1(pd.DataFrame(guessed))

    best = likeliest(known)
    return guesses(likeliest(asked), max(best.chance.quantile(_THRESHOLDS), key=partial(f1, best)))


def _steps_of(table: Path, most: int | None = None) -> pd.DataFrame:
    """A row for each step, under its solution's id. Unlike a verifier, it sees later ones."""
    keys = pd.read_parquet(table, columns=["id", "group", "first_error", *ORIGINS])
    keys = keys[(keys.first_error != UNKNOWN) & (keys.generator != JUNK)].set_index("id")
    keys, ids, lengths = keys.sort_index()[:most], [], []
    for row in rows_with(table, keys.index.tolist()):
        example = row.example
        count, sizes = (
            len(example.steps),
            [len(example.fields[n]) for n in ("solution", "question")],
        )
        for place, step in enumerate(example.steps):
            ids.append(row.id)
            lengths.append((place, count, count - place, len(step), len(step.split()), *sizes))
    return pd.DataFrame(lengths, pd.Index(ids, "uint64"), _FEATURES).join(keys)
