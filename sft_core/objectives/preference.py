"""A chat model that is trained on preference pairs, by DPO (training/losses.py).

An answer's *implicit reward* is β times the log of how much likelier the model makes it than its
reference does. The model is judged by how often the chosen answer has the higher one, or by its
pass rate where the pairs come from graded samples.

That accuracy can rise while the model gets worse: DPO may make both answers less likely, and it
tends to lengthen what the model writes. So both of those are reported too.

Besides those of any scores, its tables have these columns (evaluation/rewards.py, written.py):

| Column | Has |
| --- | --- |
| `chosen_reward`, `rejected_reward` | The implicit rewards |
| `reference_loss` | The reference's `loss`, which is that of the chosen answer |
| `rejected_tokens` | The other answer's length, as `tokens` is the chosen one's |
| `written_tokens`, `written_cut_off` | For a few prompts, the answer that the model writes itself |
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from sft_core.base.errors import BadInput
from sft_core.config.settings import Recipe
from sft_core.metrics import PASS_RATE, MetricSet
from sft_core.metrics.bounds import Estimate
from sft_core.objectives.base import GateMetric, RowChange
from sft_core.objectives.chat import Chat
from sft_core.objectives.solver import ProblemSolver
from sft_core.reports.plots import BAD, GOOD, THEIRS, Plot
from sft_core.store.models import RowForm

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A decision mentions it if the chosen answers' loss is this many times the reference's.
_NOTABLE_RISE = 1.25


def _margins(scores: pd.DataFrame) -> pd.Series:
    return scores.chosen_reward - scores.rejected_reward


def _wins(differences: pd.Series) -> pd.Series:
    """A tie is half of one."""
    return (1 + np.sign(differences)) / 2


def _gain(ours: pd.DataFrame, theirs: pd.DataFrame) -> Estimate:
    return Estimate.of_mean(ours.group, _wins(_margins(ours)) - _wins(_margins(theirs)), least=-1)


def _preferences(scores: pd.DataFrame) -> dict[str, float]:
    margins, longer_by = _margins(scores), scores.tokens - scores.rejected_tokens
    low, high = Estimate.of_mean(scores.group, _wins(margins), least=0).interval(least=0)
    found = {
        "preference_accuracy": _wins(margins).mean(),
        "preference_accuracy_low": low,
        "preference_accuracy_high": high,
        "reward_margin": margins.mean(),
        "chosen_reward": scores.chosen_reward.mean(),
        "chosen_log_likelihood": -scores.loss.sum() / scores.tokens.sum(),
        "rejected_log_likelihood": scores.choices.map(sum).sum() / scores.rejected_tokens.sum(),
        "chosen_tokens": scores.tokens.mean(),
        "rejected_tokens": scores.rejected_tokens.mean(),
        "chosen_is_longer": _wins(longer_by).mean(),
        "prefers_longer": _wins(margins * longer_by).mean(),
    }
    if "written_tokens" in scores and scores.written_tokens.notna().any():
        found["answer_tokens"] = scores.written_tokens.mean()
        found["answers_cut_off"] = scores.written_cut_off.mean()
    return found


_TITLES = {
    "chosen_reward": "Implicit reward of the chosen answers",
    "chosen_log_likelihood": "Log-likelihood of a chosen token",
    "rejected_log_likelihood": "Log-likelihood of a rejected token",
    "chosen_tokens": "Length of the chosen answers",
    "rejected_tokens": "Length of the rejected answers",
    "chosen_is_longer": "The chosen answer is the longer",
    "prefers_longer": "The model prefers the longer",
    "answer_tokens": "Length of its own answers",
    "answers_cut_off": "Its own answers that do not end",
}
_ACCURACY = ("preference_accuracy", "preference_accuracy_low", "preference_accuracy_high")
PREFERENCES = MetricSet(_preferences, (*_ACCURACY, "reward_margin", *_TITLES), _TITLES)


class Preference(Chat):
    name = "preference"
    needs = "a prompt with a chosen and a rejected answer in every row"
    rows = "preference pairs"
    gate = GateMetric("preference_accuracy", "preference accuracy", _gain)
    metric_sets: ClassVar[tuple[MetricSet, ...]] = (PREFERENCES,)
    has_pairs = True

    def takes(self, form: RowForm) -> bool:
        return form.paired

    def check(self, recipe: Recipe) -> None:
        data = recipe.data
        for source, own in data.sampling.items():
            if own.keep != "pairs":
                raise BadInput(f"objective: preference needs {data.sample_key(source)}.keep=pairs.")
        if data.junk or data.train_on == "choice":
            setting = "junk=0" if data.junk else "train_on=response"
            raise BadInput(f"Preference pairs have no labels. Set data.{setting}.")

    def measures(self, table: pd.DataFrame) -> bool:
        is_unscored = "loss" not in table and super().measures(table)
        return "chosen_reward" in table or is_unscored

    def caveat(self, judged: pd.DataFrame) -> str | None:
        if "reference_loss" not in judged:
            return None
        before, now = (
            judged[each].sum() / judged.tokens.sum() for each in ("reference_loss", "loss")
        )
        if now < _NOTABLE_RISE * before:
            return None
        return (
            f"The chosen answers have become less likely: their loss rose from {before:.2f} to "
            f"{now:.2f} a token. Read what the model writes."
        )

    def plots(
        self, ours: pd.DataFrame, theirs: pd.DataFrame, against: str, loss: Plot
    ) -> Iterator[Plot]:
        def draw(axes: "Axes") -> None:
            edges = np.histogram_bin_edges([ours.chosen_reward, ours.rejected_reward], 30).tolist()
            for answer, colour in (("chosen", GOOD), ("rejected", BAD)):
                axes.hist(ours[f"{answer}_reward"], edges, color=colour, alpha=0.6, label=answer)
            axes.axvline(0, color=THEIRS, linewidth=1)
            axes.set(title="Implicit rewards", xlabel="Below 0, less likely than before")
            axes.legend()

        yield Plot("The implicit rewards of the chosen and the rejected answers", draw)
        yield loss

    def row_changes(self, ours: pd.DataFrame, theirs: pd.DataFrame) -> RowChange:
        now, before = (1 / (1 + np.exp(-_margins(it).clip(-30, 30))) for it in (ours, theirs))
        names = pd.Series("chance of the chosen answer", ours.index)
        return RowChange(before, now, _wins(_margins(ours)) - _wins(_margins(theirs)), names)

    def row_fields(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {name: row[name] for name in ("chosen_reward", "rejected_reward")}


class SolvingPreference(Preference):
    """It keeps the name, and is listed first, so it is taken where there is a grader."""

    gate = ProblemSolver.gate
    metric_sets = (PASS_RATE,)

    def applies_to(self, recipe: Recipe) -> bool:
        return bool(recipe.data.sources_to_solve)

    def measures(self, table: pd.DataFrame) -> bool:
        return "pass_rate" in table
