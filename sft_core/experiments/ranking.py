"""Picking the best of a sweep's trials, on tuning groups that none of them was trained on."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd

from sft_core.base.errors import Failure
from sft_core.data.balance import GATE_HASHES
from sft_core.evaluation.assessment import assess, base_of
from sft_core.evaluation.evaluator import Evaluator
from sft_core.evaluation.paired import gain
from sft_core.experiments.replay import Replay, common_scoring
from sft_core.loaded.locating import model_of_run
from sft_core.pipeline.direct_run import DirectRun
from sft_core.store import Do, Home
from sft_core.store.champions import read_champions
from sft_core.store.models import Model
from sft_core.store.runs import Against

_RISK = 0.05


class TrialScores(NamedTuple):
    """All on the same rows, in the same order."""

    trials: dict[str, pd.DataFrame]
    bases: dict[str, pd.DataFrame]
    """Those of each trial's base model."""


def scores_of(home: Home, do: Do, runs: Sequence[Replay]) -> TrialScores:
    """Every model is scored on the first trial's tuning groups. Unless the trials differ in their
    data, each has done that itself, and no model is loaded."""
    steps = [DirectRun(home, it.resolved, do, until="balance", pin=it.pins) for it in runs]
    suite = steps[0]["grade"].suite(steps[0]["balance"]).held_out_only()
    evaluator = Evaluator(home, common_scoring(runs[0].resolved.recipe, runs), do)
    history = read_champions(home, runs[0].resolved.champions_track).history
    tables, bases = {}, {}
    for run in runs:
        model = model_of_run(home, run.record, do)
        base: dict[Against, Model] = {"base model": base_of(evaluator, suite, model)}
        ours, theirs = assess(evaluator, suite, model, base, history).judged
        tables[run.record.id], bases[run.record.id] = ours, theirs["base model"]
    common = reduce(pd.Index.intersection, (each.index for each in tables.values()))
    first = tables[runs[0].record.id].loc[common]
    # With another split, a tuning row of the first trial may be one of another trial's gate.
    gates = np.concatenate([np.load(it["balance"].folder / "rows" / GATE_HASHES) for it in steps])
    first = first[~first.index.isin(gates) & ~first.group.isin(gates)]
    if first.group.nunique() < 2:
        raise Failure(
            "The trials cannot be compared: of the first one's tuning groups, too few are unused "
            "by all the others. Try settings that leave the split as it is."
        )
    return TrialScores(*({run: it[run].loc[first.index] for run in it} for it in (tables, bases)))


def best_of(scores: Mapping[str, pd.DataFrame]) -> str:
    """The best in the gate's metric. Of equals, the one with the lowest loss."""
    first = next(iter(scores.values()))

    def merit(run: str) -> tuple[float, float]:
        own = scores[run]
        loss = own.loss.sum() / own.bytes.sum() if "loss" in own else 0
        return round(gain(own, first).value, 12), -loss

    return max(scores, key=merit)


def tied_with(best: str, scores: Mapping[str, pd.DataFrame]) -> list[str]:
    """The trials that the paired test cannot tell from the best."""
    others = [run for run in scores if run != best]
    return [run for run in others if not beats(scores[best], scores[run], len(others))]


def beats(best: pd.DataFrame, other: pd.DataFrame, comparisons: int) -> bool:
    """As the best was picked from several, the risk is shared out, by Bonferroni's rule."""
    return gain(best, other).lower(1 - _RISK / comparisons) > 0
