"""All that is measured of a model, beside its references. Each piece of it is cached work."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from sft_core.base.errors import Failure, file_listing
from sft_core.config.settings import Recipe
from sft_core.data.columns import COLUMNS, columns_of
from sft_core.data.tables import HOLDOUT
from sft_core.evaluation.metrics import metrics_of
from sft_core.evaluation.readable import Unreadable, tokens_to_score
from sft_core.evaluation.readings import Readings
from sft_core.evaluation.reasoning import measure_reasoning
from sft_core.evaluation.sample_size import is_capped
from sft_core.evaluation.slices import slices_of
from sft_core.inference.scoring import read_scores
from sft_core.model import champions as contenders
from sft_core.pipeline import works as steps
from sft_core.pipeline.works import Downloaded, HeldOut
from sft_core.store.home import Home
from sft_core.store.models import Model, ModelRecord
from sft_core.store.outputs import Do, Output, Part
from sft_core.store.runs import Against, Metrics, Slice

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assessment:
    table: Path
    """The held-out examples."""
    tokens: Path
    """The same, as the model reads them."""
    scores: pd.DataFrame
    references: dict[Against, pd.DataFrame]
    left_out: int
    """Rows that one of the models was trained on."""
    capped: bool
    """Whether `validation.max_rows` left some unscored."""
    metrics: Metrics
    reference: Metrics
    """Of the first reference."""
    slices: tuple[Slice, ...]


@dataclass(frozen=True)
class Evaluator:
    home: Home
    recipe: Recipe
    inputs: Downloaded
    do: Do

    def assess(
        self,
        model: Model,
        references: Mapping[Against, Model],
        examples: Output,
        history: Sequence[ModelRecord] = (),
    ) -> Assessment:
        """`history` has the models that one of these may have gone on from."""
        rows = HeldOut(rows=examples.part(HOLDOUT), files=self.inputs.files)
        held_out = Readings(self.recipe, self.inputs.pins, rows, self.do)
        models, earlier = [model, *references.values()], [each.recipe.data for each in history]
        tables = _common([self._scores(each, held_out) for each in models])
        unseen = ~pd.concat(
            [held_out.trained_on(each, tables[0], earlier) for each in models], axis=1
        ).any(axis=1)
        if not unseen.any():
            raise Failure(
                "The models were trained on every held-out row, so they cannot be compared. "
                "Restore the split, or give the recipe another name."
            )
        ours, *theirs = (table[unseen] for table in tables)
        metrics, reference = metrics_of(ours), metrics_of(theirs[0])

        for name, rows in self.inputs.sets.items():
            named = Readings(self.recipe, self.inputs.pins, rows, self.do, name)
            own, other = _common([self._scores(each, named) for each in models[:2]])
            overlap = int(named.trained_on(model, own, earlier).sum())
            if overlap:
                log.warning("%d rows of the set %s share a group with training rows", overlap, name)
            metrics |= _named(name, metrics_of(own) | {"rows": len(own), "overlap": overlap})
            reference |= _named(name, metrics_of(other))
        if self.inputs.problems:
            found = measure_reasoning(
                self.home, self.recipe, self.inputs.problems, model, self.base_of(model), self.do
            )
            metrics |= _named("reasoning", found)

        slices: tuple[Slice, ...] = ()
        if slice_by := self.recipe.validation.slice_by:
            columns = columns_of(self.inputs.rows.path.parent / COLUMNS, held_out.rows.rows.path)
            slices = tuple(slices_of(slice_by, columns, ours, theirs[0]))
        return Assessment(
            table=held_out.rows.rows.path,
            tokens=self._tokens(model, held_out).path,
            scores=ours,
            references=dict(zip(references, theirs, strict=True)),
            left_out=int((~unseen).sum()),
            capped=is_capped(self.recipe, held_out.rows.rows.path),
            metrics=metrics,
            reference=reference,
            slices=slices,
        )

    def base_of(self, model: Model) -> Model:
        """A model that was trained whole no longer needs its base, so that may not be at hand."""
        return contenders.with_base(model, self.do, self.inputs.weights).untrained()

    def _scores(self, model: Model, rows: Readings) -> pd.DataFrame:
        work = steps.score(self.home, model.under(self.recipe), model, self._tokens(model, rows))
        return read_scores(self.do(work).folder)

    def _tokens(self, model: Model, readings: Readings) -> Part:
        """Through the model's own prompt, template and tokenizer."""
        rows = readings.rows.but(rows=readings.table_for(model))
        try:
            return tokens_to_score(model.under(self.recipe), model.tokenizer, rows, self.do)
        except Unreadable as reasons:
            raise Failure(
                f"Model {model.id[:8]} cannot read any held-out row of {file_listing(rows.files)}: "
                f"{reasons}. If it is a champion that no longer suits the data, give the recipe "
                "another name."
            ) from None


def _common(tables: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """A row may be too long for one model's tokenizer and not for another's."""
    ids = tables[0].index
    for table in tables[1:]:
        ids = ids[ids.isin(table.index)]
    if ids.empty:
        raise Failure("There is no held-out row that all the models can read.")
    return [table.loc[ids] for table in tables]


def _named(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}.{name}": value for name, value in metrics.items()}
