"""A step verifier, or process reward model: it gives a verdict after each step of a solution.

The layout is RLHFlow's, which is an ordinary conversation: each step is a user's turn, and its
verdict the answer. To score a solution, every verdict is filled in as "right", so one pass reads
them all, and none depends on a later step or on what the model made of an earlier one.

A step is wrong if that verdict is at least as likely as the other. So no threshold is fitted on any
rows. That wrong steps are rare is made up for in training, by `data.error_weight`.

Its scores have a column `step_log_odds`. Their `choices` are those of the whole solution, as any
verifier's are, so either kind can be the other's champion.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from scipy.special import expit, log_expit, logsumexp

from sft_core.base.errors import BadInput, Unusable
from sft_core.base.first_error import CLEAN, UNKNOWN
from sft_core.config.settings import DataSettings, Recipe
from sft_core.config.settings.validation import Aggregate
from sft_core.data.example import Example, exchange, verdicts_of
from sft_core.data.prompt_template import render_prompt, variables_of
from sft_core.metrics import MetricSet
from sft_core.metrics.classification import ACCURACY, CALIBRATION, RANKING
from sft_core.metrics.first_error import DRIFT, FIRST_ERRORS, f1_gain, has_f1, is_named
from sft_core.metrics.voting import VOTING
from sft_core.objectives.base import (
    EncodedQuery,
    GateMetric,
    Inference,
    Prediction,
    Quotation,
    RowChange,
)
from sft_core.objectives.classifier import choosing_among, in_words, largest_difference
from sft_core.objectives.verifier import SolutionVerifier
from sft_core.reports.plots import BAD, GOOD, Plot
from sft_core.reports.sections import ScoredStep, ScoredSteps, Table, without_middle
from sft_core.store.models import RowForm

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMED, _PASSED, _MISSED, _TOO_EARLY, _FALSE_ALARM = _OUTCOMES = (
    "The first wrong step is named",
    "A clean solution passes",
    "The first wrong step is missed",
    "An earlier step is blamed",
    "A clean solution is faulted",
)
_SHOWN_OF_EACH, _AT_EACH_END = 2, 300
_CARD_STEPS = ["7 + 5 = 12.", "The answer is 12."]


def of_the_solution(step_log_odds: np.ndarray, aggregate: Aggregate) -> np.ndarray:
    """The log-probabilities that it is wrong, and that it is right."""
    odds = {"min": step_log_odds.min(keepdims=True), "last": step_log_odds[-1:]}
    counted = odds.get(aggregate, step_log_odds)
    so_far = np.cumsum([0, *log_expit(counted)])
    # It is wrong if some step is the first wrong one. 1 - product would round to 0.
    return np.array([logsumexp(so_far[:-1] + log_expit(-counted)), so_far[-1]])


def _log_odds(log_likelihoods: np.ndarray) -> np.ndarray:
    """Each step has one for each verdict."""
    return log_likelihoods[1::2] - log_likelihoods[::2]


def _of_the_steps(step_log_odds: np.ndarray) -> Prediction:
    wrong = np.flatnonzero(step_log_odds <= 0)
    return {
        "step_scores": expit(step_log_odds).tolist(),
        "first_error": int(wrong[0]) if len(wrong) else CLEAN,
    }


def _by_final_answer(metrics: MetricSet) -> MetricSet:
    """A pick or a vote is right if its final answer is, where the rows say that."""

    def measure(scores: pd.DataFrame) -> Mapping[str, float]:
        found = dict(metrics.measure(scores))
        if not (is_known := scores.answer_is_right != UNKNOWN).any():
            return found
        by_answer = scores.assign(label=scores.label.mask(is_known, scores.answer_is_right))
        return found | {n: it for n, it in metrics.measure(by_answer).items() if n != "auroc"}

    return metrics._replace(measure=measure)


class WholeSolutions(SolutionVerifier):
    """A step verifier, on rows that give no F1: a named set with one label for each solution, or a
    slice with only flawed ones."""

    name = "steps"
    needs = "solutions with `step_labels` or a `first_error`"
    metric_sets: ClassVar[tuple[MetricSet, ...]] = (
        FIRST_ERRORS,
        DRIFT,
        ACCURACY,
        _by_final_answer(RANKING),
        _by_final_answer(VOTING),
        CALIBRATION,
    )
    judges_steps = True

    def check(self, recipe: Recipe) -> None:
        super().check(recipe)
        data = recipe.data
        for source in data.sampling:
            raise BadInput(
                f"{data.sample_key(source)} labels whole solutions, and objective: steps needs a "
                "label for each step."
            )
        if "solution" not in variables_of(data.prompt_template):
            raise BadInput("data.prompt_template needs {{ solution }}, for the first step.")
        if verdicts_of(data.responses) == ["+", "-"]:
            raise BadInput("data.responses has + for a wrong step. Swap the two responses.")

    def separator(self, form: RowForm, data: DataSettings) -> str:
        return data.step_separator

    def render(self, example: Example, prompt_template: str, responses: Sequence[str]) -> Example:
        """Up to the first wrong step. Where only the solution is known to be wrong, the last."""
        if not example.steps:
            raise Unusable("the solution is empty")
        verdicts, label = verdicts_of(responses), example.label or 0
        end = None if label or example.first_error is None else example.first_error + 1
        first, *later = example.steps[:end]
        opening = render_prompt(prompt_template, example.fields | {"solution": first})
        turns = [turn for step in (opening, *later) for turn in exchange(step, verdicts[1])]
        turns[-1]["content"] = verdicts[label]
        return example.but(messages=turns, choices=verdicts)

    def answer(
        self, model: Inference, queries: Sequence[EncodedQuery], form: RowForm, recipe: Recipe
    ) -> list[Prediction]:
        words, aggregate = verdicts_of(recipe.data.responses), recipe.validation.aggregate
        return [
            in_words(self.predict(of_the_solution(odds, aggregate)), words) | _of_the_steps(odds)
            for odds in map(_log_odds, model.log_likelihoods(queries))
        ]

    def completed(
        self, scores: pd.DataFrame, recipe: Recipe, answers: Callable[[], list[Prediction]]
    ) -> pd.DataFrame:
        odds, aggregate = scores.choices.map(_log_odds), recipe.validation.aggregate
        whole = odds.map(lambda each: of_the_solution(each, aggregate))
        return scores.assign(choices=whole, step_log_odds=odds)

    def with_predictions(self, scores: pd.DataFrame) -> pd.DataFrame:
        """A verifier of another kind has one step, which is the whole solution."""
        odds = scores.get("step_log_odds", scores.choices.map(_log_odds))
        found = pd.DataFrame(map(_of_the_steps, odds), odds.index).assign(step_log_odds=odds)
        return super().with_predictions(scores).assign(**found.add_prefix("predicted_"))

    def drift(self, ours: pd.DataFrame, theirs: pd.DataFrame) -> pd.Series:
        return largest_difference(ours.predicted_step_scores, theirs.predicted_step_scores)

    def row_fields(self, row: Mapping[str, Any]) -> dict[str, Any]:
        own = {"step_scores": row["predicted_step_scores"]}
        return super().row_fields(row) | own | {"predicted_error": row["predicted_first_error"]}

    def card_choices(self, form: RowForm, data: DataSettings) -> Example:
        row = {"kind": "graded", "fields": self.card_row(form, data), "steps": _CARD_STEPS[:1]}
        return choosing_among(verdicts_of(data.responses)).but(**row)

    def card_code(self, form: RowForm, recipe: Recipe) -> dict[str, Any]:
        return {"steps": _CARD_STEPS, "right": verdicts_of(recipe.data.responses)[1]}

    def card_row(self, form: RowForm, data: DataSettings) -> dict[str, str]:
        return super().card_row(form, data) | {"solution": _CARD_STEPS[0]}


class Steps(WholeSolutions):
    """It keeps the name, and is listed first, so it is taken where the rows give an F1."""

    rows = "solutions with labelled steps"
    gate = GateMetric("first_error_f1", "first-error F1", f1_gain)

    def measures(self, table: pd.DataFrame) -> bool:
        return has_f1(table)

    def compared_rows(self, judged: pd.DataFrame) -> pd.DataFrame:
        return judged

    def caveat(self, judged: pd.DataFrame) -> str | None:
        return None

    def plots(
        self, ours: pd.DataFrame, theirs: pd.DataFrame, against: str, loss: Plot
    ) -> Iterator[Plot]:
        yield Plot("The scores of right and wrong steps", lambda axes: _draw_scores(axes, ours))
        yield from super().plots(ours, theirs, against, loss)

    def tables(self, scores: pd.DataFrame, form: RowForm, data: DataSettings) -> Iterator[Table]:
        counts = _outcomes(scores).value_counts()
        rows = [(outcome, f"{counts.get(outcome, 0):,}") for outcome in _OUTCOMES]
        yield Table("First errors", ("Outcome", "Solutions"), rows)

    def row_changes(self, ours: pd.DataFrame, theirs: pd.DataFrame) -> RowChange:
        now, before = map(_chance_of_first_error, (ours, theirs))
        change = is_named(ours).astype(int) - is_named(theirs)
        return RowChange(before, now, change, pd.Series("probability of its labels", ours.index))

    def disputed_rows(self, scores: pd.DataFrame) -> pd.Series:
        return _chance_of_first_error(scores[~is_named(scores)]).sort_values(kind="stable")

    def flips(self, ours: pd.DataFrame, theirs: pd.DataFrame) -> pd.DataFrame:
        first, second = (each.predicted_first_error for each in (theirs, ours))
        rows = pd.DataFrame({"label": ours.first_error, "first": first, "second": second})
        return rows[is_named(ours) != is_named(theirs)]

    def quotation(self, scores: pd.DataFrame) -> Quotation:
        shown = (outcomes := _outcomes(scores)).groupby(outcomes).head(_SHOWN_OF_EACH)
        shown = shown.sort_values(key=lambda each: each.map(_OUTCOMES.index), kind="stable")

        def section(row: int, place: str, example: Example) -> ScoredSteps:
            scored = zip(example.steps, scores.predicted_step_scores[row], strict=True)
            steps = [
                ScoredStep(without_middle(text, _AT_EACH_END), score, at == example.first_error)
                for at, (text, score) in enumerate(scored)
            ]
            question = without_middle(example.fields["question"], _AT_EACH_END)
            return ScoredSteps(f"{shown[row]}: {place}", question, steps)

        return Quotation("Solutions, step by step", shown.index.tolist(), section)


def _outcomes(scores: pd.DataFrame) -> pd.Series:
    true, found = scores.first_error, scores.predicted_first_error
    cases = {
        _PASSED: (true == CLEAN) & (found == CLEAN),
        _FALSE_ALARM: true == CLEAN,
        _NAMED: found == true,
        _TOO_EARLY: (found != CLEAN) & (found < true),
    }
    return pd.Series(np.select(list(cases.values()), list(cases), _MISSED), scores.index)


def _labelled_scores(step_scores: Sequence[float], first_error: int) -> tuple[list, list]:
    """Those of its right steps, and of its wrong one."""
    end = len(step_scores) if first_error == CLEAN else first_error
    return list(step_scores[:end]), list(step_scores[end:][:1])


def _chance_of_first_error(scores: pd.DataFrame) -> pd.Series:
    parts = map(_labelled_scores, scores.predicted_step_scores, scores.first_error)
    chances = [np.prod(right) * np.prod(1 - np.array(wrong)) for right, wrong in parts]
    return pd.Series(chances, scores.index, float)


def _draw_scores(axes: "Axes", scores: pd.DataFrame) -> None:
    parts = list(map(_labelled_scores, scores.predicted_step_scores, scores.first_error))
    for at, (name, colour) in enumerate((("right", GOOD), ("wrong", BAD))):
        if own := [score for each in parts for score in each[at]]:
            shares = np.full(len(own), 1 / len(own))
            axes.hist(own, 20, range=(0, 1), weights=shares, color=colour, alpha=0.6, label=name)
    axes.set(title="Scores of steps", xlabel="score", ylabel="share of the steps with that label")
    axes.legend(loc="upper center")
