"""Measuring a model and its references on the held-out rows, the named sets and the problems."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from sft_core.base.errors import Failure
from sft_core.data.download import columns_of
from sft_core.data.source import RowTable
from sft_core.evaluation import solving
from sft_core.evaluation.benchmarks import anchor_gains, benchmark_differences, benchmark_metrics
from sft_core.evaluation.exposure import were_trained_on
from sft_core.evaluation.final_answers import with_ballots
from sft_core.evaluation.gate import is_capped, limited_gains
from sft_core.evaluation.paired import Difference, differences
from sft_core.evaluation.rereading import trained_on
from sft_core.evaluation.scoring import Evaluator
from sft_core.evaluation.slices import SOURCES, slices_by_source, slices_of, source_metrics
from sft_core.inference.interface import Results, TaskPin
from sft_core.metrics import is_labelled, judged_rows, metrics_of
from sft_core.model.files import with_base
from sft_core.store import Do, Output, Part
from sft_core.store.models import Model, ModelRecord
from sft_core.store.runs import Against, Metrics, Slice

log = logging.getLogger(__name__)

HELD_OUT = ""  # The held-out rows among the named sets, none of which can have this name.


class AllSeen(Failure):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"The models were trained on every held-out {what}, so they cannot be compared. "
            "Undo the change to the split, or rename the recipe to start with no champion."
        )


@dataclass(frozen=True)
class EvalData:
    """Everything that this run's models are measured on."""

    held_out: RowTable
    columns: Path
    """The held-out rows' values in the columns of `validation.slice_by`."""
    sets: Mapping[str, RowTable]
    problems: Output | None
    base_weights: Part
    """This run's, which an earlier adapter probably shares."""
    sampled: Mapping[str, Part]
    """The problems of each source that has `sample`."""
    split: Part
    """The rows on both sides, which tell which of those problems are held out."""
    benchmarks: Mapping[str, TaskPin]

    def held_out_only(self) -> "EvalData":
        return replace(self, sets={}, problems=None, benchmarks={})


@dataclass(frozen=True)
class Assessment:
    """What was measured of a model, and of its references on the same rows."""

    table: Path
    """The held-out examples."""
    tokens: Path
    """The same, as the model reads them."""
    scores: pd.DataFrame
    """Of the rows with a label, if there are any. So are `reference_scores`."""
    reference_scores: dict[Against, pd.DataFrame]
    left_out: int
    """Held-out rows that were not used, because one of the models was trained on them."""
    capped: bool
    """Whether `validation.max_rows` left some unscored."""
    metrics: Metrics
    reference_metrics: Metrics
    """Those of the first reference: the champion, or else the base model."""
    slices: tuple[Slice, ...]
    pairs: dict[str, tuple[pd.DataFrame, pd.DataFrame]]
    """All the scores of the model and its first reference: for `HELD_OUT`, and for each set."""
    benchmarks: dict[str, tuple[Results, Results]]
    solving: tuple[pd.DataFrame, dict[Against, pd.DataFrame]] | None = None
    """The model's and its references', on the held-out problems of a recipe with `keep: right`."""

    @property
    def judged(self) -> tuple[pd.DataFrame, dict[Against, pd.DataFrame]]:
        """What the gate compares."""
        if self.pass_rates and not is_labelled(self.scores):
            return self.pass_rates
        return self.scores, self.reference_scores

    def differences(self) -> tuple[Difference, ...]:
        """Each metric beside that of the first reference, with a paired interval."""
        found = []
        if self.pass_rates:
            found += differences(self.pass_rates[0], next(iter(self.pass_rates[1].values())))
        for name, pair in self.pairs.items():
            found += differences(*pair, prefix=name and f"{name}.")
        return (*found, *benchmark_differences(self.benchmarks))


def evaluate(
    evaluator: Evaluator,
    suite: EvalData,
    model: Model,
    references: Mapping[Against, Model],
    history: Sequence[ModelRecord] = (),
) -> Assessment:
    """No figure counts a row that one of the models was trained on. The anchor takes no named set,
    and only the benchmarks with a limit on their gain. `history` has the earlier champions, from
    which one of these models may have continued training."""
    recipe, do, held_out = evaluator.recipe, evaluator.do, suite.held_out
    models, first = dict([("candidate", model), *references.items()]), next(iter(references))
    earlier = [each.recipe.data for each in history]
    # Everything is tokenized before a device is taken, and in an order that loads each model once.
    tokens = {
        (who, name): evaluator.tokens(each, table)
        for who, each in models.items()
        for name, table in {HELD_OUT: held_out, **suite.sets}.items()
        if name == HELD_OUT or who in ("candidate", first)
    }
    scores, results, anchored = {}, {}, limited_gains(recipe.gate)
    with evaluator.replicas:
        for (who, name), rows in tokens.items():
            scores[who, name] = evaluator.scores(models[who], rows, f"the {who}")
            for task, pin in suite.benchmarks.items() if name == HELD_OUT else ():
                if who in ("candidate", first) or task in anchored:
                    results[who, task] = evaluator.benchmark(models[who], task, pin, f"the {who}")
        rates = _pass_rates(evaluator, suite, models)
        if suite.problems:
            base = base_of(evaluator, suite, model)
            on_problems = solving.compare(evaluator, suite.problems, model, base)

    def unseen_rows(name: str, table: RowTable) -> tuple[list[pd.DataFrame], int]:
        """Each model's scores of the rows that none was trained on, and the count of others."""
        takers = [who for who in models if (who, name) in scores]
        what = f"set {name}" if name else "the held-out data"
        common = with_keys(common_rows(what, [scores[who, name] for who in takers]), table, do)
        seen = (
            trained_on(evaluator.home, models[it], table, common[0], earlier, do) for it in takers
        )
        is_seen = pd.concat(seen, axis=1).any(axis=1)
        return [each[~is_seen] for each in common], int(is_seen.sum())

    (ours, *theirs), left_out = unseen_rows(HELD_OUT, held_out)
    if ours.empty:
        raise AllSeen("row")
    metrics, reference = metrics_of(ours), metrics_of(theirs[0])
    pairs = {HELD_OUT: (ours, theirs[0])}
    if rates:
        solved, solved_before = map(solving.measure, rates[:2])
        # The gate's metric comes first, as lists of runs show the first.
        metrics = metrics | solved if is_labelled(judged_rows(ours)) else solved | metrics
        reference |= solved_before
    for name, table in suite.sets.items():
        (own, other), overlap = unseen_rows(name, table)
        if overlap:
            log.warning(
                f"The set {name} is measured on {len(own):,} of its {len(own) + overlap:,} rows. "
                "One of the models was trained on the others' questions or groups."
            )
        if own.label.nunique() == scores["candidate", name].label.nunique():  # No class is lost.
            pairs[name] = own, other
            metrics |= _prefixed(f"{name}.", metrics_of(own))
            reference |= _prefixed(f"{name}.", metrics_of(other))
        metrics |= _prefixed(f"{name}.", {"rows": len(own), "overlap": overlap})
    if suite.problems:
        metrics |= _prefixed("reasoning.", on_problems)
    benchmarks = {n: (results["candidate", n], results[first, n]) for n in suite.benchmarks}
    on_benchmarks = benchmark_metrics(benchmarks)
    metrics, reference = metrics | on_benchmarks[0], reference | on_benchmarks[1]
    beside_anchor = (n for n in suite.benchmarks if ("anchor", n) in results)
    metrics |= anchor_gains(
        {n: (results["candidate", n], results["anchor", n]) for n in beside_anchor}
    )
    slices = tuple(slices_by_source(held_out, ours, theirs[0])) if recipe.data.sources else ()
    for found, by_source in zip((metrics, reference), source_metrics(slices), strict=True):
        found |= by_source
    for found, solved_by in zip((metrics, reference), rates, strict=False):
        for source, own in solved_by.groupby("source") if recipe.data.sources else ():
            found |= _prefixed(f"{SOURCES}.{source}.", solving.measure(own))
    ours, theirs = judged_rows(ours), list(map(judged_rows, theirs))
    if slice_by := recipe.validation.slice_by:
        columns = columns_of(suite.columns, held_out.rows.path)
        slices += tuple(slices_of(slice_by, columns, ours, theirs[0]))
    return Assessment(
        table=held_out.rows.path,
        tokens=tokens["candidate", HELD_OUT].path,
        scores=ours,
        reference_scores=dict(zip(references, theirs, strict=True)),
        left_out=left_out,
        capped=is_capped(recipe, held_out.rows.path),
        metrics=metrics,
        reference_metrics=reference,
        slices=slices,
        pairs=pairs,
        benchmarks=benchmarks,
        pass_rates=(rates[0], dict(zip(references, rates[1:], strict=True))) if rates else None,
    )


def base_of(evaluator: Evaluator, suite: EvalData, model: Model) -> Model:
    """The model before its training. For a full fine-tune, that may have to be fetched again."""
    return with_base(model, evaluator.do, suite.base_weights).untrained()


def _pass_rates(
    evaluator: Evaluator, suite: EvalData, models: Mapping[str, Model]
) -> list[pd.DataFrame]:
    """Each model's, on the held-out problems that none of them was trained on."""
    if not (sources := solving.sources_to_solve(evaluator.recipe)):
        return []
    tables = [
        solving.solve_held_out(evaluator, suite.sampled, suite.split, model, f"the {who}")
        for who, model in models.items()
    ]
    problems = pd.concat(
        pd.read_parquet(suite.sampled[name].path, columns=["hash", "question"]).assign(source=name)
        for name in sources
    )
    problems = problems.drop_duplicates("hash").set_index("hash").loc[tables[0].index]
    is_seen = np.zeros(len(problems), bool)
    for model in models.values():
        is_seen |= tables[0].group.isin(model.groups()).to_numpy()
        is_seen |= were_trained_on(evaluator.home, model, list(problems.question), evaluator.do)
    tables = [table.assign(source=problems.source)[~is_seen] for table in tables]
    if tables[0].empty:
        raise AllSeen("problem")
    return tables


def with_keys(scores: list[pd.DataFrame], table: RowTable, do: Do) -> list[pd.DataFrame]:
    """Each model's scores, with the columns that the metrics need to know of the rows."""
    columns = ["id", "question", "member", "stratum"]
    keys = pd.read_parquet(table.rows.path, columns=columns).set_index("id")
    return [it.assign(**keys.loc[it.index]) for it in with_ballots(scores, table.rows, do)]


def common_rows(what: str, tables: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """A row may be too long for one model's tokenizer and not for another's."""
    ids = tables[0].index
    for table in tables[1:]:
        ids = ids[ids.isin(table.index)]
    if ids.empty:
        raise Failure(f"There is no row of {what} that all the models can read.")
    return [table.loc[ids] for table in tables]


def _prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {prefix + name: value for name, value in metrics.items()}
