"""`Evaluator`: from a model and rows to scores, each piece as cached work."""

from dataclasses import dataclass, field

import pandas as pd

from sft_core.base.errors import Failure, file_listing
from sft_core.config.settings import Recipe
from sft_core.data.row_stats import RowStats, TokenizeStats
from sft_core.data.source import RowTable
from sft_core.evaluation.answering import StoredInference, queries_of
from sft_core.evaluation.rereading import as_read_by
from sft_core.inference.interface import Results, TaskPin
from sft_core.inference.jobs import (
    RESULTS,
    SCORES,
    BenchmarkKey,
    BenchmarkNames,
    Executor,
    ScoreSettings,
    benchmark_work,
    score_work,
)
from sft_core.inference.replicas import Replicas
from sft_core.model.spec import ModelSpec
from sft_core.objectives import objective_of
from sft_core.objectives.base import Prediction
from sft_core.store import Do, Home, Part
from sft_core.store.models import Model
from sft_core.text.steps import template_work, tokenize_work


class NoReadableRow(Failure):
    """A model can read none of a table's rows."""

    def __init__(self, model: str, table: RowTable, reasons: str) -> None:
        self.details = f"any row of {file_listing(table.files)}: {reasons}"
        super().__init__(
            f"Model {model[:8]} cannot read {self.details}. If it is a champion that no longer "
            "suits the data, give the recipe another name."
        )


@dataclass(frozen=True)
class Evaluator:
    """Call it inside `with evaluator.replicas`. A model stays loaded until that block ends."""

    home: Home
    recipe: Recipe
    """This run's. Each model keeps its own prompt, chat template, tokenizer and precision."""
    do: Do
    replicas: Replicas = field(default_factory=Replicas)

    def tokens(self, model: Model, table: RowTable) -> Part:
        """The table's rows as this model reads them."""
        recipe, own_table = model.scoring_recipe(self.recipe), as_read_by(model, table, self.do)
        return self.tokenized(recipe, model.tokenizer, own_table, model.id)

    def texts(self, model: Model, table: RowTable) -> Part:
        """The same rows before they are tokenized."""
        recipe, own_table = model.scoring_recipe(self.recipe), as_read_by(model, table, self.do)
        return self.do(template_work(recipe, own_table, model.tokenizer, to_score=True)).part(
            "rows"
        )

    def tokenized(
        self, recipe: Recipe, tokenizer: Part, table: RowTable, model_id: str = ""
    ) -> Part:
        """The same for any model with this recipe and tokenizer, such as one not yet trained."""
        text = self.do(template_work(recipe, table, tokenizer, to_score=True))
        tokens = self.do(tokenize_work(recipe, table.but(rows=text.part("rows")), tokenizer))
        stats = TokenizeStats.of(tokens)
        if stats.holdout:
            return tokens.part("holdout")
        reasons = [*RowStats.of(text).reasons, *stats.reasons]
        if stats.too_long:
            reasons.append(f"longer than {stats.limit:,} tokens (data.max_length)")
        raise NoReadableRow(model_id, table, ", ".join(reasons) or "there are no rows")

    def scores(
        self, model: Model, tokens: Part, name: str = "the model", is_capped: bool = True
    ) -> pd.DataFrame:
        """A row for each example, with its group. `name` is for progress messages, and
        `is_capped` says whether `validation.max_rows` applies."""
        spec, most = self.spec(model), self.recipe.validation.max_rows
        settings = ScoreSettings.of(spec.numerics, most if is_capped else None)
        work = score_work(settings, model, tokens, Executor.of(self.replicas, spec), name)
        scores = pd.read_parquet(self.do(work).folder / SCORES).set_index("id")
        objective, recipe = objective_of(model), model.scoring_recipe(self.recipe)

        def answers() -> list[Prediction]:
            queries = queries_of(tokens, scores.index)
            return objective.answer(self.inference(model, name), queries, model.form, recipe)

        return objective.completed(scores, recipe, answers)

    def inference(self, model: Model, name: str) -> StoredInference:
        return StoredInference(model, self.spec(model), self.replicas, self.do, name)

    def benchmark(self, model: Model, name: str, pin: TaskPin, who: str) -> Results:
        """The model's results on one of `validation.benchmarks`."""
        spec, settings = self.spec(model), self.recipe.validation.benchmarks[name]
        key = BenchmarkKey.of(spec.numerics, settings, pin, model.recipe.model.template_options)
        names = BenchmarkNames(settings.task, name, who)
        work = benchmark_work(key, model, Executor.of(self.replicas, spec), names)
        return Results.load(self.do(work).folder / RESULTS)

    def spec(self, model: Model) -> ModelSpec:
        return ModelSpec.of(self.home, model.scoring_recipe(self.recipe), model)
