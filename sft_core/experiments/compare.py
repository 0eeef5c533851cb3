"""`sft compare`: what differs between two runs, and which has the better model."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from sft_core.base.errors import BadInput, Failure
from sft_core.base.locations import write_atomically
from sft_core.data.source import RowTable
from sft_core.data.summary import changes_since, summary_in
from sft_core.evaluation.evaluate import CANDIDATE, AllSeen, Assessment, EvalData, evaluate
from sft_core.evaluation.gate import REASONING
from sft_core.evaluation.paired import Difference, ScoreTables
from sft_core.evaluation.scoring import Evaluator
from sft_core.experiments.past_run import (
    PastRun,
    changes,
    common_scoring,
    environment_changes,
    load_past_run,
)
from sft_core.experiments.report import comparison_page
from sft_core.experiments.results import Conclusion, Flip, RunComparison
from sft_core.objectives import gate_metric
from sft_core.pipeline.lazy_steps import LazySteps
from sft_core.pipeline.model_refs import model_of_run
from sft_core.pipeline.preloading import preloading_for_scoring
from sft_core.store import Do, Home
from sft_core.store.champions import read_champions
from sft_core.store.gc import without_gc
from sft_core.store.models import Model


def compare_runs(first_run: str, second_run: str) -> RunComparison:
    with without_gc() as (home, plain_do), preloading_for_scoring(home, plain_do) as do:
        first, second = runs = load_past_run(home, first_run), load_past_run(home, second_run)
        models = [model_of_run(home, each.record, do, each.resolved.recipe.model) for each in runs]
        owner, suite, found = _on_rows_of_either(home, do, runs, models)
        measured = (*found.differences(), *_reasoning(first, second))
        gate, groups = found.gated.objective.gate, found.gated.groups
        gated = next(each for each in measured if each.metric == gate.name)
        better = runs[(gated.difference > 0) != gate.is_loss]
        data = changes(*map(_versions, runs))
        summaries = [summary for each in runs if (summary := summary_in(each.record))]
        conclusion = _conclusion(gated, better.name, groups, models[0].id == models[1].id)
        comparison = RunComparison(
            first=first.record.id,
            second=second.record.id,
            conclusion=str(conclusion),
            better=better.record.id if gated.is_clear else None,
            metric=gate.name,
            differences=measured,
            rows_of=owner.record.id,
            rows=len(found.held_out.ours),
            groups=groups,
            left_out=found.left_out,
            flipped=tuple(_flips(suite.held_out, found.held_out.judged)),
            settings=changes(first.settings, second.settings),
            data=data,
            data_summary=changes_since(*summaries) if data and len(summaries) == 2 else (),
            environment=environment_changes(first.environment, second.environment),
            page=home.runs / second.record.id / f"compared-with-{first.name}.html",
        )
        write_atomically(comparison.page, comparison_page(comparison, conclusion, runs, found))
    return comparison


def _on_rows_of_either(
    home: Home, do: Do, runs: tuple[PastRun, PastRun], models: list[Model]
) -> tuple[PastRun, EvalData, Assessment]:
    """The newer run's rows are tried first, so the order of the two changes only the signs. A
    trial's come last, as any other run has trained on its tuning groups."""
    errors: list[Failure] = []
    for run in sorted(runs, key=lambda it: (not it.record.is_trial, it.record.started))[::-1]:
        try:
            suite = _suite(home, do, run)
            evaluator = Evaluator(home, common_scoring(run.resolved.recipe, runs), do)
            history = read_champions(home, run.resolved.champions_track).history
            pair = {CANDIDATE: models[1], "other model": models[0]}
            return run, suite, evaluate(evaluator, suite, pair, history)
        except BadInput as error:
            errors.append(error)
        except AllSeen:
            errors.append(
                Failure(
                    f"Each held-out row of run {run.name} was trained on by the other. Name other "
                    "rows: sft eval RECIPE --on FILE --run RUN --against RUN"
                )
            )
    raise errors[0]


def _suite(home: Home, do: Do, run: PastRun) -> EvalData:
    steps = LazySteps(home, run.resolved, do, until="balance", pin=run.pins)
    try:
        suite = steps["grade"].suite(run.resolved.recipe, steps["balance"])
    except (BadInput, FileNotFoundError):
        run.check_data()
        raise
    return (
        suite.held_out_only()
        if run.record.is_trial
        else replace(suite, reasoning=None, with_trust=False)
    )


def _reasoning(first: PastRun, second: PastRun) -> Iterator[Difference]:
    """As each run recorded them, if both solved the same problems in the same way."""
    setups = [(it.resolved.recipe.validation.reasoning, it.pins.problems) for it in (first, second)]
    before, after = first.record.metrics or {}, second.record.metrics or {}
    for name in (f"{REASONING}.{each}" for each in ("accuracy", "mean_tokens", "cut_off")):
        if setups[0] == setups[1] and name in before and name in after:
            yield Difference.of(name, after[name], before[name])


def _versions(run: PastRun) -> dict[str, str]:
    return run.pins.data_revisions | {run.pins.model.name: run.pins.model.revision}


def _flips(table: RowTable, scores: ScoreTables) -> Iterator[Flip]:
    if (rows := scores.objective.flips(scores.ours, scores.theirs)) is None:
        return
    places = pd.read_parquet(table.rows.path, columns=["id", "source", "row"]).set_index("id")
    rows = rows.join(places).sort_values(["source", "row"])
    for each in rows.to_dict("records"):
        yield Flip(file=table.files[each.pop("source")], **each)


def _conclusion(gated: Difference, ahead: str, groups: int, is_one_model: bool) -> Conclusion:
    if is_one_model and not gated.difference:
        return Conclusion("There is no difference", "the two runs have the same weights.")
    title = gate_metric(gated.metric).title
    return Conclusion(
        f"Run {ahead} is better" if gated.is_clear else "The two cannot be told apart",
        f"on {groups:,} groups, the {title} of the second less that of the "
        f"first is {gated.in_words}.",
    )
