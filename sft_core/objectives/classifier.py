"""A classifier: it picks one of a row's choices, and is judged by its balanced accuracy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from sft_core.base.errors import Unusable
from sft_core.config.settings import DataSettings, Recipe
from sft_core.data.example import Example, exchange, verdicts_of
from sft_core.data.formats.flat import DEFAULT_CHOICES
from sft_core.data.row_reader import Unanswered
from sft_core.data.split import has_several_labels
from sft_core.data.tables import NO_LABEL
from sft_core.metrics import LIKELIHOOD, MetricSet
from sft_core.metrics.bounds import balancing_shares
from sft_core.metrics.classification import (
    ACCURACY,
    CALIBRATION,
    RANKING,
    accuracy_gain,
    calibration_curve,
    confusion,
    correct,
    picks,
)
from sft_core.metrics.voting import VOTING, vote_curve
from sft_core.objectives.base import (
    EncodedQuery,
    GateMetric,
    Inference,
    Objective,
    Prediction,
    RowChange,
)
from sft_core.objectives.chat import refuse_solutions
from sft_core.objectives.ready_made import PromptSamples
from sft_core.reports.plots import BAD, GOOD, OURS, THEIRS, Plot, tick_whole_numbers
from sft_core.reports.sections import Table, Verbatim
from sft_core.store.models import RowForm
from sft_core.store.runs import Metrics

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Classifier(Objective):
    name = "classifier"
    needs = "rows with a `statement` and a `label`"
    rows = "rows with labels"
    gate = GateMetric("accuracy", "balanced accuracy", accuracy_gain)
    metric_sets: ClassVar[tuple[MetricSet, ...]] = (
        ACCURACY,
        RANKING,
        VOTING,
        CALIBRATION,
        LIKELIHOOD,
    )
    trained_share = 0

    def takes(self, form: RowForm) -> bool:
        return form.labelled and form.kind == "statement"

    def query_shapes(self, form: RowForm) -> list[Unanswered]:
        return [Unanswered(("label", "final_answer"), (*form.verdicts, "No")[0])]

    def prompter(
        self, form: RowForm, data: DataSettings, samples: PromptSamples
    ) -> Callable[[Example], Example]:
        def checked(example: Example) -> Example:
            check_choices(example)
            refuse_solutions(example, form, data)
            return example

        return checked

    def warm_up(self, model: Inference) -> None:
        model.prepare_to_score()

    def answer(
        self, model: Inference, queries: Sequence[EncodedQuery], form: RowForm, recipe: Recipe
    ) -> list[Prediction]:
        usual = form.verdicts or verdicts_of(recipe.data.responses)
        return [
            in_words(self.predict(found), query.example.choices or usual)
            for query, found in zip(queries, model.log_likelihoods(queries), strict=True)
        ]

    def predict(self, log_likelihoods: np.ndarray) -> Prediction:
        chances = np.exp(log_likelihoods - np.logaddexp.reduce(log_likelihoods)).tolist()
        label = int(log_likelihoods.argmax())
        prediction = {"label": label, "probability": chances[label], "probabilities": chances}
        if len(chances) != 2:
            return prediction | {"log_odds": None}
        odds = float(log_likelihoods[1] - log_likelihoods[0])
        return prediction | {"log_odds": odds, "score": chances[1]}

    def measures(self, table: pd.DataFrame) -> bool:
        return "label" in table and bool((table.label != NO_LABEL).any())

    def judged_rows(self, scores: pd.DataFrame) -> pd.DataFrame:
        return scores[scores.label != NO_LABEL]

    def with_predictions(self, scores: pd.DataFrame) -> pd.DataFrame:
        choices = self.judged_rows(scores).choices
        found = pd.DataFrame(map(self.predict, choices), choices.index).add_prefix("predicted_")
        return scores.assign(**found)

    def drift(self, ours: pd.DataFrame, theirs: pd.DataFrame) -> pd.Series:
        return largest_difference(ours.predicted_probabilities, theirs.predicted_probabilities)

    def compared_rows(self, judged: pd.DataFrame) -> pd.DataFrame:
        """Not those of a stratum with one label, beside others."""
        return judged[balancing_shares(judged) > 0] if _has_strata(judged) else judged

    def cannot_judge(self, judged: pd.DataFrame) -> str | None:
        if judged.label.nunique() > 1:
            return None
        return (
            "the held-out rows that could be used all have one label, so a model that always gives "
            "it would pass."
        )

    def caveat(self, judged: pd.DataFrame) -> str | None:
        """On how the sources with one label are treated, if there are any."""
        if not _has_strata(judged) or judged.label.nunique() < 2:
            return None
        if not has_several_labels(judged).any():
            return (
                "No source has held-out rows of both labels, so a model that only tells the "
                "sources apart does well on them."
            )
        if not (left_out := len(judged) - len(self.compared_rows(judged))):
            return None
        counted = f"{left_out:,} held-out {'row' if left_out == 1 else 'rows'}"
        return f"The gain leaves out {counted} from sources with one label."

    def plots(
        self, ours: pd.DataFrame, theirs: pd.DataFrame, against: str, loss: Plot
    ) -> Iterator[Plot]:
        if len(votes := vote_curve(ours)):
            yield Plot("Votes by the number of samples", lambda axes: _draw_votes(axes, votes))
        yield loss
        yield Plot("Calibration", lambda axes: _draw_calibration(axes, ours, theirs, against))

    def tables(self, scores: pd.DataFrame, form: RowForm, data: DataSettings) -> Iterator[Table]:
        names, counts = self.label_names(form, data), confusion(scores)
        called = [Verbatim(names[label]) if label < len(names) else str(label) for label in counts]
        rows = [(called[label], *(f"{n:,}" for n in row)) for label, row in counts.iterrows()]
        yield Table("Confusion", ("Label ↓ Verdict →", *called), rows)

    def label_names(self, form: RowForm, data: DataSettings) -> Sequence[str]:
        """Each label's word, where all rows have the same."""
        return ()

    def row_changes(self, ours: pd.DataFrame, theirs: pd.DataFrame) -> RowChange:
        """A row counts only if its verdict changed."""
        now, before = map(_chance_of_label, (ours, theirs))
        names = ours.label.map("probability of the true label ({})".format)
        return RowChange(before, now, correct(ours) - correct(theirs), names)

    def disputed_rows(self, scores: pd.DataFrame) -> pd.Series:
        missed = scores[correct(scores) == 0]
        # By log-likelihoods, since probabilities near 0 round to a tie.
        margins = missed.choices.combine(missed.label, lambda each, at: each[at] - each.max())
        return _chance_of_label(missed.loc[margins.sort_values(kind="stable").index])

    def flips(self, ours: pd.DataFrame, theirs: pd.DataFrame) -> pd.DataFrame:
        rows = ours[["label"]].assign(first=picks(theirs), second=picks(ours))
        return rows[correct(ours) != correct(theirs)]

    def source_table(self, metrics: Metrics) -> tuple[str, str]:
        if sum(name.startswith("recall_") for name in metrics) == 1:
            return "Recall in the sources with one label", "accuracy"
        return super().source_table(metrics)

    def row_fields(self, row: Mapping[str, Any]) -> dict[str, Any]:
        if row["label"] == NO_LABEL:
            return {}
        pick, chances = int(row["predicted_label"]), row["predicted_probabilities"]
        scores = {"score": chances[1]} if len(chances) == 2 else {"scores": chances}
        return {"prediction": pick, "correct": pick == row["label"], **scores}

    def card_choices(self, form: RowForm, data: DataSettings) -> Example | None:
        return choosing_among(DEFAULT_CHOICES).but(kind="statement")

    def card_row(self, form: RowForm, data: DataSettings) -> dict[str, str]:
        return {"statement": "Statement: Paris is in France. True or false?"}


def largest_difference(ours: pd.Series, theirs: pd.Series) -> pd.Series:
    """Each row has a list of figures."""
    return ours.combine(theirs, lambda one, other: np.abs(np.subtract(one, other)).max())


def check_choices(example: Example) -> None:
    if example.label is None:
        raise Unusable("the row has no choices for the model to pick from")


def choosing_among(words: Sequence[str]) -> Example:
    turns = exchange("Q", words[0])
    return Example(kind="pair", messages=turns, choices=list(words), label=0, group="")


def in_words(prediction: Prediction, words: Sequence[str]) -> Prediction:
    names = [word.strip() for word in words]
    by_name = dict(zip(names, prediction["probabilities"], strict=True))
    return {"verdict": names[prediction["label"]], **prediction, "probabilities": by_name}


def _chance_of_label(scores: pd.DataFrame) -> pd.Series:
    return scores.predicted_probabilities.combine(scores.label, list.__getitem__).astype(float)


def _has_strata(scores: pd.DataFrame) -> bool:
    return "stratum" in scores and scores.stratum.nunique() > 1


def _draw_calibration(axes: "Axes", ours: pd.DataFrame, theirs: pd.DataFrame, against: str) -> None:
    axes.plot([0, 1], [0, 1], color="#cbd5e1", linestyle=":")
    for scores, name, colour in ((theirs, against.lower(), THEIRS), (ours, "this model", OURS)):
        bins = calibration_curve(scores)
        axes.plot(bins.forecast, bins.outcome, color=colour, label=name, linewidth=1)
        sizes = 8 + 150 * bins.rows / bins.rows.sum()
        axes.scatter(bins.forecast, bins.outcome, s=sizes, color=colour, zorder=3)
    axes.set(title="Calibration", xlabel="probability given", ylabel="share that came true")
    axes.legend(loc="upper left")


def _draw_votes(axes: "Axes", votes: pd.DataFrame) -> None:
    for column, name, colour, style in (
        ("oracle", "oracle", THEIRS, ":"),
        ("weighted_vote", "weighted vote", OURS, ".-"),
        ("best_of_n", "best of n", GOOD, ".--"),
        ("majority", "majority", BAD, ".-"),
    ):
        axes.plot(votes.index, votes[column], style, color=colour, label=name)
    axes.set(title="Questions answered rightly", xlabel="samples for each question")
    tick_whole_numbers(axes, 8)
    lowest, highest = axes.get_ylim()
    axes.set_ylim(lowest - (highest - lowest) / 3)  # Room for the legend.
    axes.legend(loc="lower center", ncols=2, columnspacing=1)
