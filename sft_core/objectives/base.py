"""`Objective`: all that sets one kind of model apart from the others.

The rest of sft reads, trains, scores, gates, reports and serves every model in the same way, and
calls these methods wherever the kinds differ. They follow a row: how it is rendered, how the
model's output becomes a prediction, how predictions are measured, and what is shown of them.

An objective has no state. A method that depends on one model's training gets its `RowForm`, which
says what its rows were like, and its `data` settings.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import pandas as pd

from sft_core.config.settings import DataSettings, Recipe
from sft_core.data.example import Example
from sft_core.data.row_reader import Unanswered
from sft_core.data.source import Source
from sft_core.metrics import MetricSet
from sft_core.metrics.bounds import Estimate
from sft_core.objectives.ready_made import PromptSamples, ReadyMade
from sft_core.reports.plots import Plot
from sft_core.reports.sections import Section, Table
from sft_core.store.models import RowForm
from sft_core.store.runs import Metrics

Prediction = dict[str, Any]
"""What a model makes of one row: a line of `sft predict`."""

_ROLES = {
    "graded": ("question", "solution"),
    "statement": ("statement",),
    "text": ("text",),
    "conversation": ("messages",),
    "instruction": ("instruction",),
    "pair": ("prompt",),
}


class GateMetric(NamedTuple):
    """The metric on which the gate compares two models."""

    name: str
    title: str
    gain: Callable[[pd.DataFrame, pd.DataFrame], Estimate]
    """How much better our scores are than theirs, on the same rows."""
    is_loss: bool = False
    """Then less is better, and the gain is the fall as a share of their value."""

    @property
    def heading(self) -> str:
        return self.title[0].upper() + self.title[1:]

    def show(self, gain: float) -> str:
        return f"{gain:+.1%}" if self.is_loss else f"{gain:+.3f}"


class SamplingOptions(NamedTuple):
    """How a caller wants a chat model to write. By default it is greedy."""

    temperature: float = 0
    top_p: float = 1
    stop: tuple[str, ...] = ()
    seed: int = 0


class EncodedQuery(NamedTuple):
    """A caller's row, as the model is to read it."""

    example: Example
    prompt: list[int]
    choices: list[list[int]]
    """The ids that may follow the prompt, if the row has choices."""
    max_new_tokens: int | None = None
    """None unless the caller has set a limit."""
    earlier: Sequence[list[int]] = ()
    """For a row with a verdict after each step, the prompts of those before the last."""
    options: SamplingOptions | None = None
    stream: int | None = None
    """The name under which its caller listens to the text as it is written."""


class Generated(NamedTuple):
    text: str
    tokens: int
    cut_off: bool


class Inference(Protocol):
    """What an objective may ask of a loaded model, in any order and as often as it needs."""

    def log_likelihoods(self, queries: Sequence[EncodedQuery]) -> list[np.ndarray]:
        """Of each query's choices, after each of its prompts in turn."""

    def generate(
        self, queries: Sequence[EncodedQuery], count: int = 1, temperature: float = 0
    ) -> list[Generated]:
        """That many continuations of each prompt in turn. They depend on no other query."""

    def choosing(self, query: EncodedQuery, texts: Sequence[str]) -> EncodedQuery | None:
        """A query whose choices are these continuations. None if the model has no room for them."""

    def prepare_to_score(self) -> None:
        """Fail now if the model cannot score, and take the memory that the longest row needs."""


class RowChange(NamedTuple):
    """How each row fared under our model, beside theirs."""

    before: pd.Series
    now: pd.Series
    """A figure for each row, of which more is better. A caption shows its size."""
    direction: pd.Series
    """Above 0 for a row that counts as better, and below 0 for a worse one."""
    names: pd.Series
    """What a caption calls that figure."""


class Quotation(NamedTuple):
    """Held-out rows that a report shows whole."""

    title: str
    ids: list[int]
    section: Callable[[int, str, Example], Section]
    """From a row's id, its place in its file, and the row as the model has read it."""


class Objective(ABC):
    name: ClassVar[str]
    """The value of a recipe's `objective`."""
    needs: ClassVar[str]
    """The rows that it trains on, in words for someone who has given it others."""
    rows: ClassVar[str]
    """The same in a few words, which end the sentence "That is not a metric of …"."""
    gate: ClassVar[GateMetric]
    metric_sets: ClassVar[tuple[MetricSet, ...]]
    trained_share: ClassVar[float] = 1
    """Of a long row's tokens, the share that may carry a loss. Memory is estimated by it."""
    has_pairs: ClassVar[bool] = False
    """Whether a row's rejected answer is read too. The model is then trained by DPO, and its scores
    are set beside those of its reference."""
    judges_steps: ClassVar[bool] = False
    """Whether each step of a solution has a label, and gets a verdict of its own."""
    converses: ClassVar[bool] = False
    """Whether it answers a conversation in words. A report then shows what it writes."""
    has_critiques: ClassVar[bool] = False
    """Whether a row is trained on once for each `critique` that it has, and else not at all."""

    # Rendering

    @abstractmethod
    def takes(self, form: RowForm) -> bool:
        """Whether it can be trained on rows of this form."""

    def applies_to(self, recipe: Recipe) -> bool:
        """For an objective that needs more of a recipe than its rows."""
        return True

    def check(self, recipe: Recipe) -> None:
        """Raise `BadInput` before any row is read, if the recipe that names it cannot suit it."""
        return

    def render(self, example: Example, prompt_template: str, responses: Sequence[str]) -> Example:
        """The example with the turns that the model is to see. Training, validation and serving
        all take it from here to the chat template. The other two are `data`'s settings."""
        return example

    def separator(self, form: RowForm, data: DataSettings) -> str | None:
        """What a solution is split at, if the model reads it as steps."""
        return None

    def prompt_template(self, form: RowForm, data: DataSettings) -> str | None:
        """The template that wrote the model's prompts from a row's columns, if one did."""
        return None

    def ready_made(self, form: RowForm, data: DataSettings) -> ReadyMade | None:
        """What is known of the model's prompts, if they came whole with its rows but a caller may
        give their parts."""
        return None

    # Predicting

    def query_settings(self, form: RowForm, own: DataSettings, now: DataSettings) -> DataSettings:
        """The settings by which a caller's rows are read, from the model's own and today's."""
        return own.but(verdict=False)

    @abstractmethod
    def query_shapes(self, form: RowForm) -> list[Unanswered]:
        """What a caller's row may lack, in order of preference."""

    def query_roles(self, form: RowForm) -> tuple[str, ...]:
        """What a caller's row is expected to have, for the message if it does not."""
        return _ROLES[form.kind]

    def check_record(self, example: Example, record: Mapping[str, Any], source: Source) -> None:
        """Raise `Unusable` if reading a caller's record has lost something that it meant."""
        return

    @abstractmethod
    def prompter(
        self, form: RowForm, data: DataSettings, samples: PromptSamples
    ) -> Callable[[Example], Example]:
        """A function that readies a caller's row for `render`, as a training row would have come.
        It raises `Unusable` for a row that cannot be given the trained prompt."""

    def warm_up(self, model: Inference) -> None:
        """Called once, when a model has been loaded to answer callers."""
        return

    @abstractmethod
    def answer(
        self, model: Inference, queries: Sequence[EncodedQuery], form: RowForm, recipe: Recipe
    ) -> list[Prediction]:
        """The predictions for a batch of callers' rows. Validation comes here only if `completed`
        asks: it stores the rows' log-likelihoods, and hands those to `with_predictions`."""

    def predict(self, log_likelihoods: np.ndarray) -> Prediction:
        """What the model has said of a row, given the log-likelihood of each of its choices.
        `answer` and `with_predictions` both call it, so the gate measures what a caller gets."""
        return {}

    reward: Callable[[Prediction], float] | None = None
    """What a solution with this prediction earns. None for a model that judges no solutions.
    The predictions of one that does have `score` and `log_odds`, by which the best is picked.
    Such a model is also probed and calibrated: see `trust/`."""

    # Measuring

    def completed(
        self, scores: pd.DataFrame, recipe: Recipe, answers: Callable[[], list[Prediction]]
    ) -> pd.DataFrame:
        """A model's scores, with `choices` as those of each row's label, if scoring the row as it
        is rendered does not give them. `answers` has the model `answer` each row."""
        return scores

    @abstractmethod
    def measures(self, table: pd.DataFrame) -> bool:
        """Whether this is a table that its metrics and its gain can be worked out from."""

    def judged_rows(self, scores: pd.DataFrame) -> pd.DataFrame:
        """The rows of a mix that it judges a model by."""
        return scores

    def with_predictions(self, scores: pd.DataFrame) -> pd.DataFrame:
        """The table with a column `predicted_FIELD` for each field of `predict`."""
        return scores

    def metrics(self, scores: pd.DataFrame) -> Metrics:
        measured = (each.measure(scores) for each in self.metric_sets)
        return {name: float(value) for found in measured for name, value in found.items()}

    def metric_names(self) -> list[str]:
        return [name for each in self.metric_sets for name in each.names]

    def drift(self, ours: pd.DataFrame, theirs: pd.DataFrame) -> pd.Series:
        """For two forms of one model, by how much each row's score differs: a token's loss."""
        return (ours.loss - theirs.loss).abs() / ours.tokens

    def compared_rows(self, judged: pd.DataFrame) -> pd.DataFrame:
        """Those of the judged rows that count towards a gain."""
        return judged

    def cannot_judge(self, judged: pd.DataFrame) -> str | None:
        """Why a gain on these rows would show nothing, however many there are."""
        return None

    def caveat(self, judged: pd.DataFrame) -> str | None:
        """A sentence that a decision on these rows needs."""
        return None

    # Reporting

    def plots(
        self, ours: pd.DataFrame, theirs: pd.DataFrame, against: str, loss: Plot
    ) -> Iterator[Plot]:
        """The report's plots, with the training's `loss` in its place among them."""
        yield loss

    def tables(self, scores: pd.DataFrame, form: RowForm, data: DataSettings) -> Iterator[Table]:
        """The report's tables, besides those of the metrics."""
        return iter(())

    def quotation(self, scores: pd.DataFrame) -> Quotation | None:
        return None

    def row_changes(self, ours: pd.DataFrame, theirs: pd.DataFrame) -> RowChange:
        """For the report's lists of the rows that got better and worse."""
        now, before = (-each.loss / each.bytes for each in (ours, theirs))
        return RowChange(before, now, now - before, pd.Series("loss per byte", ours.index))

    def disputed_rows(self, scores: pd.DataFrame) -> pd.Series:
        """For each row whose label the model disagrees with, the probability that it gives that
        label. The surest disagreement comes first."""
        return pd.Series(dtype=float)

    def flips(self, ours: pd.DataFrame, theirs: pd.DataFrame) -> pd.DataFrame | None:
        """The `label` of each row that just one of two models gets right, and the picks of the
        `first` (theirs) and the `second`. None if a row is not simply right or wrong."""
        return None

    def source_table(self, metrics: Metrics) -> tuple[str, str]:
        """For a source with these metrics: the title of its table, and the metric to show."""
        return f"{self.gate.heading} by source", self.gate.name

    def row_fields(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """What `sft eval --rows` writes of the prediction in one row of the scores."""
        return {}

    def card_choices(self, form: RowForm, data: DataSettings) -> Example | None:
        """An example with the choices that the model card's code scores. With None, that code
        generates."""
        return None

    def card_code(self, form: RowForm, recipe: Recipe) -> dict[str, Any]:
        """Other variables of release/card.jinja, which writes that code."""
        return {}

    def card_row(self, form: RowForm, data: DataSettings) -> dict[str, str]:
        """The row that the model card's code asks about."""
        if form.kind == "text":
            return {"text": "The sum of 7 and 5 is"}
        return {"prompt": "What is 7 + 5?"}
