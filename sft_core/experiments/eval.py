"""`sft eval`: how good a model is, on the held-out rows or on any others."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from sft_core.base.errors import BadInput, Failure, key_known_as
from sft_core.base.frozen import Frozen
from sft_core.config.layers import merge
from sft_core.config.recipe import Request, Resolved
from sft_core.config.settings import Recipe
from sft_core.data.download import download_work, named_set_work
from sft_core.data.kept_columns import COLUMNS
from sft_core.data.row_stats import DownloadStats, check_rejected
from sft_core.data.source import RowTable, Source
from sft_core.data.tables import HOLDOUT, count_rows
from sft_core.evaluation.evaluate import (
    ALREADY,
    BASE,
    CANDIDATE,
    AllSeen,
    Assessment,
    EvalData,
    base_of,
    evaluate,
    face_gate,
)
from sft_core.evaluation.gate import judge
from sft_core.evaluation.paired import Difference
from sft_core.evaluation.scoring import Evaluator
from sft_core.experiments.rows_file import check_destination, write_rows
from sft_core.model.files import untrained
from sft_core.pipeline import pins
from sft_core.pipeline.data_checks import warn_of_rejections
from sft_core.pipeline.lazy_steps import LazySteps
from sft_core.pipeline.model_refs import ModelRef, ModelResolver
from sft_core.pipeline.pins import pin_set
from sft_core.pipeline.preloading import preloading_for_scoring
from sft_core.pipeline.tracks import resolve_in
from sft_core.release.publish import Publisher
from sft_core.store import Do, Home, Output
from sft_core.store.champions import read_champions
from sft_core.store.gc import without_gc
from sft_core.store.models import Model
from sft_core.store.runs import Decision, Metrics, Moment, Slice, find_run
from sft_core.trust.findings import findings

_NAME = "on"


class EvalOptions(Frozen):
    """The options of `sft eval`."""

    run: str | None = None
    base: bool = False
    on: str | None = None
    split: str | None = None
    by: tuple[str, ...] = ()
    against: str | None = None
    unseen: bool = False
    rows: Path | None = None


class Evaluation(Frozen):
    recipe: str
    model: Path
    against: str | None
    """What the reference is. None if `--on` or `--base` came without `--against`."""
    metrics: Metrics
    reference: Metrics
    differences: tuple[Difference, ...]
    slices: tuple[Slice, ...]
    gate: Decision | None
    """What the gate would say, if this is the comparison that it makes. Nothing is promoted."""
    findings: tuple[str, ...] = ()
    """In words, whether a verifier beats the blind baseline, and how it fares on junk."""
    files: tuple[str, ...] = ()
    """The files of `--on` whose rows were scored."""
    rows: int
    """How many were scored. The next two count among them."""
    trained_on: int = 0
    reference_trained_on: int = 0
    left_out: dict[str, int] = {}
    """How many were not, for each reason."""


class _RowsToScore(NamedTuple):
    data: EvalData
    set_aside: int = 0
    conflicts: int = 0
    """Rows that repeat an earlier one but for their label. The first label counts."""


def run_eval(request: Request, asked: EvalOptions) -> Evaluation:
    if asked.run and asked.base:
        raise BadInput("--run and --base each name the model to score. Give one of them.")
    if asked.split and not asked.on:
        raise BadInput("--split chooses among the splits of --on, which is missing.")
    if not all(asked.by):
        raise BadInput("--by takes the name of a column.")
    if asked.by:
        slicing = {"validation": {"slice_by": list(asked.by)}}
        request = request.but(overrides=merge(request.overrides or {}, slicing))
    naming = key_known_as("validation.slice_by", "--by") if asked.by else nullcontext()
    with naming, without_gc() as (home, plain_do), preloading_for_scoring(home, plain_do) as do:
        if asked.on:
            return _on_source(home, do, request, asked.on, asked)
        return _on_held_out(home, do, request, asked)


def _on_source(home: Home, do: Do, request: Request, on: str, asked: EvalOptions) -> Evaluation:
    resolved = resolve_in(home, _with_set(request, on))
    if asked.rows:
        check_destination(asked.rows, resolved.recipe, request)
    recipe, models = resolved.recipe, _models(home, do, resolved, asked)
    if not asked.by:  # The recipe's own slices are of columns of the training data.
        recipe = recipe.but(validation=recipe.validation.but(slice_by=()))
    rows = _read_set(recipe, on, asked.split, asked.by, do)
    return _measure(Evaluator(home, recipe, do), resolved.track, rows, models, asked)


def _on_held_out(home: Home, do: Do, request: Request, asked: EvalOptions) -> Evaluation:
    resolved = resolve_in(home, request)
    if asked.rows:
        check_destination(asked.rows, resolved.recipe, request)
    models, is_the_gates = _models(home, do, resolved, asked), not (asked.against or asked.base)
    if not is_the_gates:
        alone = resolved.recipe.validation.but(sets={}, reasoning=None, benchmarks={})
        resolved = resolved.but(recipe=resolved.recipe.but(validation=alone))
    steps = LazySteps(home, resolved, do, pin=pins.pin_all(home, resolved).but(start=None))
    evaluator = Evaluator(home, resolved.recipe, do)
    suite = steps["grade"].suite(resolved.recipe, steps["balance"])
    if not is_the_gates:
        rows = _RowsToScore(replace(suite, to_solve=None))
        return _measure(evaluator, resolved.track, rows, models, asked.but(unseen=True))
    [model] = models.values()
    found, decision = _as_the_gate_would(evaluator, suite, resolved.track, model, asked.run)
    _give_first_trust(evaluator, resolved.track, found)
    if asked.rows:
        write_rows(asked.rows, suite.held_out, found.held_out)
    return Evaluation(
        recipe=resolved.recipe.name,
        model=model.folder,
        against=next(iter(found.held_out.references)),
        metrics=found.metrics,
        reference=found.reference_metrics,
        differences=found.differences(),
        slices=found.slices,
        gate=decision,
        findings=findings(found.trusts.get(model.id)),
        rows=len(found.held_out.ours),
        left_out={"trained on": found.left_out} if found.left_out else {},
    )


def _as_the_gate_would(
    evaluator: Evaluator, suite: EvalData, track: str, model: Model, run: str | None
) -> tuple[Assessment, Decision]:
    """A run's model is compared with the champion, and the champion with its base model."""
    home = evaluator.home
    record = find_run(home, run) if run else None
    pinned = record and pins.Pins.stored(home, home.runs / record.id / pins.PINS)
    start, tries = pinned.start if pinned else None, record and record.gate and record.gate.tries
    outcome = face_gate(evaluator, suite, track, model, start, tries or 1)
    found, decision = outcome.assessment, outcome.decision.worded_for(Moment.PENDING)
    if found:
        return found, decision
    models = {CANDIDATE: model, BASE: base_of(evaluator, suite, model)}
    found = evaluate(evaluator, suite, models, outcome.champions.history)
    beside = judge(evaluator.recipe.gate, found.gated, found.metrics, found.capped)
    reason = f"{ALREADY} Beside its base, {beside.finding}"
    return found, (decision if run else beside).but(reason=reason)


def _give_first_trust(evaluator: Evaluator, track: str, found: Assessment) -> None:
    """To a champion of an earlier release. One that has any keeps it, as this may be a what-if."""
    champion = read_champions(evaluator.home, track).current
    if champion and not champion.trust and (trust := found.trusts.get(champion.id)):
        Publisher(evaluator.home, track, evaluator.recipe, evaluator.do).renew(trust, upload=False)


def _models(home: Home, do: Do, resolved: Resolved, asked: EvalOptions) -> dict[str, Model]:
    """The model to score and then its reference, if it has one, each under what it is called."""
    resolver = ModelResolver(home, resolved)
    model = resolver.load(ModelRef.from_options(asked.run, base=asked.base), do).model
    if not asked.against:
        return {"model": model}
    if not (against := ModelRef.parse(asked.against, "base", "champion", "tag", "run")):
        raise BadInput(
            "--against takes base, champion, a tag such as v2, or a run's id, "
            f"not {asked.against!r}."
        )
    if against.kind == "base":  # The model's own, since the recipe may name another by now.
        base = untrained(model, do, resolved.recipe.model)
        return {"model": model, BASE: base}
    reference = resolver.load(against, do)
    return {"model": model, reference.title: reference.model}


def _measure(
    evaluator: Evaluator,
    track: str,
    rows: _RowsToScore,
    models: dict[str, Model],
    asked: EvalOptions,
) -> Evaluation:
    recipe, table = evaluator.recipe, rows.data.held_out
    history = read_champions(evaluator.home, track).history
    try:
        found = evaluate(evaluator, rows.data, models, history, keep_seen=not asked.unseen)
    except AllSeen as seen:
        message = f"All {seen.count:,} rows were trained on, so none is left to score."
        raise Failure(message) from None
    scores, keys = found.held_out, pd.read_parquet(table.rows.path, columns=["source", "copies"])
    if asked.rows:
        write_rows(asked.rows, table, scores)
    past_limit = ", or past validation.max_rows" if recipe.validation.max_rows else ""
    left_out = {
        "set aside": rows.set_aside,
        "repeats": int(keys.copies.sum()) - len(keys) - rows.conflicts,
        "repeats with another label": rows.conflicts,
        f"too long or unreadable{past_limit}": len(keys) - len(scores.ours) - found.left_out,
        "trained on": found.left_out,
    }
    model, *_ = models.values()
    return Evaluation(
        recipe=recipe.name,
        model=(model.trained or model.weights).path,
        against=next(iter(scores.references), None),
        metrics=found.metrics,
        reference=found.reference_metrics,
        differences=found.differences(),
        slices=found.slices,
        gate=None,
        findings=findings(found.trusts.get(model.id)),
        files=tuple(table.files[index] for index in keys.source.unique()) if asked.on else (),
        rows=len(scores.ours),
        trained_on=int(scores.ours.trained_on.sum()),
        reference_trained_on=int(scores.theirs.trained_on.sum()) if scores.references else 0,
        left_out={reason: count for reason, count in left_out.items() if count},
    )


def _with_set(request: Request, on: str) -> Request:
    """The request with `on` as the path of a named set, all of whose rows are scored unless the
    request itself sets a limit."""
    overrides = merge({"validation": {"max_rows": None}}, request.overrides or {})
    own = {"validation": {"sets": {_NAME: {"path": on}}}}
    return request.but(overrides=merge(overrides, own))


def _read_set(
    recipe: Recipe, on: str, split: str | None, kept_columns: tuple[str, ...], do: Do
) -> _RowsToScore:
    """`recipe` has been through `_with_set`. `on` may also be the name of a set of its own."""
    name = on if on in recipe.validation.sets else _NAME
    settings = recipe.validation.sets[name]
    settings = settings.but(split=split or settings.split)
    source = pin_set(recipe, name, settings).but(kept_columns=kept_columns)
    source, read = _read(source, settings.columns is None, do)
    check_rejected([read], recipe.data.max_rejected)
    warn_of_rejections(read)
    distinct = do(named_set_work(source, read.part("rows")))
    stats = DownloadStats.of(read)
    table = RowTable(source=source, rows=distinct.part(HOLDOUT), files=stats.file_names)
    side = source.side_to_score(has_holdout=count_rows(read.folder / HOLDOUT) > 0)
    keys = pd.read_parquet(read.folder / f"rows/{side}.parquet", columns=["id", "label"])
    conflicts = int((keys.label != keys.groupby("id").label.transform("first")).sum())
    return _RowsToScore(
        EvalData(table, read.folder / COLUMNS, title="the source"), stats.rejected, conflicts
    )


def _read(source: Source, has_recipes_columns: bool, do: Do) -> tuple[Source, Output]:
    """The file may lack the columns of `data.group_by`, and may use the standard names where the
    training data has its own. An error is reported for the recipe's columns."""
    ungrouped = source.but(group_by=())
    readings = [source, ungrouped]
    if has_recipes_columns:
        readings.append(ungrouped.but(columns={}, label=None))
    errors: dict[str, BadInput] = {}
    for each in readings:
        if (work := download_work(each)).key not in errors:
            try:
                return each, do(work)
            except BadInput as error:
                errors[work.key] = error
    raise errors[download_work(ungrouped).key]
