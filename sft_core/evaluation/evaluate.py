"""`evaluate`: measuring a model beside its references. A run, `sft eval`, `sft compare` and a sweep
all call it. `face_gate` takes the champion and the anchor as references, and adds the decision."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sft_core.base.errors import Failure
from sft_core.data.kept_columns import columns_of
from sft_core.data.source import RowTable
from sft_core.evaluation.benchmarks import anchor_gains, benchmark_differences, benchmark_metrics
from sft_core.evaluation.exposure import were_trained_on
from sft_core.evaluation.final_answers import with_final_answers
from sft_core.evaluation.gate import REASONING, is_capped, judge, limited_gains
from sft_core.evaluation.paired import Difference, ScoreTables, prefixed
from sft_core.evaluation.probing import Probes
from sft_core.evaluation.rereading import trained_on
from sft_core.evaluation.rewards import references_of, with_rewards
from sft_core.evaluation.scoring import Evaluator
from sft_core.evaluation.slices import SOURCES, slices_by_source, slices_of, source_metrics
from sft_core.evaluation.solving import SampledProblems, against_base, solve_held_out
from sft_core.evaluation.written import prompts_of, with_written
from sft_core.inference.interface import Results, TaskPin
from sft_core.model.files import load_champion, untrained
from sft_core.model.folder import METADATA_FILE
from sft_core.objectives import objective_for_table, objective_of
from sft_core.store import UNBUILT, Output, Part
from sft_core.store.champions import Champions, held_champions, read_champions
from sft_core.store.models import Model, ModelRecord, Start
from sft_core.store.runs import Decision, Metrics, Slice
from sft_core.store.trust import Trust, scoring_settings, trust_settings
from sft_core.trust.blind import against_blind
from sft_core.trust.blind_guesser import against_guesser
from sft_core.trust.calibration import calibrate

log = logging.getLogger(__name__)

ALREADY = "This model already is the champion."
CANDIDATE, BASE, _CHAMPION, _ANCHOR = "candidate", "base model", "champion", "anchor"

_HELD_OUT = ""  # The held-out rows among the named sets, none of which can have this name.
_KEYS = ["id", "question", "member", "stratum", "first_error", "answer_is_right"]


class AllSeen(Failure):
    def __init__(self, what: str, count: int) -> None:
        self.count = count
        super().__init__(
            f"The models were trained on every held-out {what}, so they cannot be compared. "
            "Undo the change to the split, or rename the recipe to start with no champion."
        )


@dataclass(frozen=True)
class EvalData:
    """Everything that models are to be measured on."""

    held_out: RowTable
    columns: Path
    """The held-out rows' values in the columns of `validation.slice_by`."""
    is_mix: bool = False
    """Whether they come from `data.sources`, so that each source is measured too."""
    title: str = "the held-out data"
    base_weights: Part = UNBUILT
    """This run's, which an earlier adapter probably shares."""
    sets: Mapping[str, RowTable] = field(default_factory=dict)
    to_solve: SampledProblems | None = None
    reasoning: Output | None = None
    """The problems of `validation.reasoning`."""
    benchmarks: Mapping[str, TaskPin] = field(default_factory=dict)
    with_trust: bool = True
    """Whether a verifier gets its blind baseline, its probes and its calibration."""
    with_answers: bool = False
    """Whether chat models answer a few prompts, for a report."""
    training: Part | None = None
    """The rows that the held-out ones were split from. Only then is a verifier calibrated."""
    prior: float | None = None
    """The share of right solutions among the held-out rows, before they were balanced."""

    def held_out_only(self, with_trust: bool = False) -> "EvalData":
        return replace(self, sets={}, reasoning=None, benchmarks={}, with_trust=with_trust)


@dataclass(frozen=True)
class Assessment:
    """What was measured of a model, and of its references on the same rows."""

    table: RowTable
    """The held-out examples."""
    tokens: Path
    """The same, as the model reads them."""
    held_out: ScoreTables
    """Each table's column `trained_on` says whether its model was trained on the row."""
    left_out: int
    """Held-out rows that were not used, because one of the models was trained on them."""
    capped: bool
    """Whether `validation.max_rows` left some unscored."""
    sets: dict[str, ScoreTables]
    pass_rates: ScoreTables | None
    """On the held-out problems, for a recipe with `keep: right` or `keep: pairs`."""
    benchmarks: dict[str, tuple[Results, Results]]
    metrics: Metrics
    reference_metrics: Metrics
    """Those of the first reference."""
    slices: tuple[Slice, ...]
    trusts: dict[str, Trust]
    """Of the model and its first reference, by their ids, if they are verifiers."""
    probes: Probes | None
    """The model's own."""

    @property
    def gated(self) -> ScoreTables:
        """What the gate compares."""
        return _gated(self.held_out, self.pass_rates)

    def differences(self) -> tuple[Difference, ...]:
        """Each metric beside that of the first reference, with a paired interval."""
        found = self.pass_rates.differences() if self.pass_rates else []
        found += self.held_out.differences()
        for name, scores in self.sets.items():
            found += scores.differences(prefix=f"{name}.")
        return (*found, *benchmark_differences(self.benchmarks))


def evaluate(
    evaluator: Evaluator,
    suite: EvalData,
    models: Mapping[str, Model],
    history: Sequence[ModelRecord] = (),
    keep_seen: bool = False,
) -> Assessment:
    """`models` has the one to measure and then its references, each under what it is called.

    Unless `keep_seen`, no figure counts a row that one of them was trained on. `history` has the
    earlier champions, from which one may have continued training.
    """
    raw = _run_models(evaluator, suite, models)
    compare = partial(_on_common_rows, evaluator, models, history)
    scored = compare(suite.title, suite.held_out, raw.scores[_HELD_OUT])
    held_out = scored if keep_seen else _unseen(scored)
    if held_out.ours.empty:
        raise AllSeen("row", len(scored.ours))

    # Ours and the reference's. The gate's metric comes first, as lists of runs show the first.
    gated = _gated(held_out, raw.pass_rates)
    others = [each for each in (held_out, raw.pass_rates) if each and each is not gated]
    figures = [(each.metrics, each.reference_metrics) for each in (gated, *others)]
    judged = _judged_by_model(models, held_out)
    probes = {who: each.beside(judged[who]) for who, each in raw.probes.items() if who in judged}
    trusts = {who: _trust(evaluator, suite, judged[who], each) for who, each in probes.items()}
    figures.append(_of_the_pair(models, {who: each.metrics for who, each in trusts.items()}))
    sets = {}
    for name, table in suite.sets.items():
        whole = compare(f"set {name}", table, raw.scores[name])
        own = _unseen(whole)
        if overlap := len(whole.ours) - len(own.ours):
            log.warning(
                f"The set {name} is measured on {len(own.ours):,} of its {len(whole.ours):,} rows. "
                "One of the models was trained on the others' questions or groups."
            )
        all_labels = next(iter(raw.scores[name].values())).label
        if own.ours.label.nunique() == all_labels.nunique():  # No class is lost.
            sets[name] = own
            figures.append(_under(name, own))
            blind = {
                who: prefixed(name, _against_blind(evaluator, scores, table.rows))
                for who, scores in _judged_by_model(models, own).items()
                if who in trusts
            }
            figures.append(_of_the_pair(models, blind))
        figures.append((prefixed(name, {"rows": len(own.ours), "overlap": overlap}), {}))
    figures.append((prefixed(REASONING, raw.reasoning), {}))
    figures += [benchmark_metrics(raw.benchmarks), (anchor_gains(raw.beside_anchor), {})]

    slices = tuple(slices_by_source(suite.held_out, held_out)) if suite.is_mix else ()
    figures.append(source_metrics(slices))
    if raw.pass_rates and suite.is_mix:
        figures += _by_source(raw.pass_rates)
    recipe, rows = evaluator.recipe, suite.held_out.rows.path
    if slice_by := recipe.validation.slice_by:
        slices += tuple(slices_of(slice_by, columns_of(suite.columns, rows), held_out.judged))
    return Assessment(
        table=suite.held_out,
        tokens=raw.tokens,
        held_out=held_out,
        left_out=len(scored.ours) - len(held_out.ours),
        capped=is_capped(recipe, rows),
        sets=sets,
        pass_rates=raw.pass_rates,
        benchmarks=raw.benchmarks,
        metrics={name: value for ours, _ in figures for name, value in ours.items()},
        reference_metrics={name: value for _, theirs in figures for name, value in theirs.items()},
        slices=slices,
        trusts={each.model: each for each in reversed(trusts.values())},  # An export has its id.
        probes=probes.get(next(iter(models))),
    )


def base_of(evaluator: Evaluator, suite: EvalData, model: Model) -> Model:
    """The model before its training. For a full fine-tune, that may have to be fetched again."""
    return untrained(model, evaluator.do, suite.base_weights)


class Outcome(NamedTuple):
    champions: Champions
    decision: Decision
    assessment: Assessment | None
    """None where the model already is the champion, and nothing was scored."""


def face_gate(
    evaluator: Evaluator,
    suite: EvalData,
    track: str,
    model: Model,
    start: Start | None,
    tries: int = 1,
) -> Outcome:
    """Scoring can take hours. If the champion changes meanwhile, the new one is scored too."""
    home = evaluator.home
    while True:
        with held_champions(home, track) as champions:
            champion = champions.current
            if champion and champion.id == model.id:
                unchanged = champion.decision.but(verdict="unchanged", reason=ALREADY)
                return Outcome(champions, unchanged, None)
            references = {
                name: load_champion(home, track, each, evaluator.do, suite.base_weights)
                for name, each in zip((_CHAMPION, _ANCHOR), champions.references, strict=False)
            } or {BASE: base_of(evaluator, suite, model)}
            found = evaluate(evaluator, suite, {CANDIDATE: model, **references}, champions.history)
        latest = read_champions(home, track)
        if latest.reference_ids == champions.reference_ids:
            break
    if not evaluator.recipe.faces_gate:
        return Outcome(latest, _on_tuning_groups(found), found)
    decision = judge(evaluator.recipe.gate, found.gated, found.metrics, found.capped, tries)
    if withdrawn := _withdrawn(latest, model, start):
        reason = f"Rolled back: someone withdrew {withdrawn}, and only `sft promote` restores it."
        decision = decision.but(promoted=False, verdict="rolled-back", reason=reason)
    return Outcome(latest, decision, found)


class _RawResults(NamedTuple):
    tokens: Path
    scores: dict[str, dict[str, pd.DataFrame]]
    """By table, and then by model."""
    probes: dict[str, Probes]
    pass_rates: ScoreTables | None
    reasoning: Metrics
    benchmarks: dict[str, tuple[Results, Results]]
    beside_anchor: dict[str, tuple[Results, Results]]


def _run_models(evaluator: Evaluator, suite: EvalData, models: Mapping[str, Model]) -> _RawResults:
    """All that needs a device. Everything is tokenized before one is taken, and in an order that
    loads each model once. The anchor takes no probe or named set, and only the benchmarks with a
    limit on their gain."""
    pair, anchored = list(models)[:2], limited_gains(evaluator.recipe.gate)
    ours, tables = pair[0], {_HELD_OUT: suite.held_out, **suite.sets}
    tokens = {
        (who, name): evaluator.tokens(model, table)
        for who, model in models.items()
        for name, table in tables.items()
        if name == _HELD_OUT or who in pair
    }
    probes = {
        who: Probes.of(evaluator, models[who], suite.held_out)
        for who in pair
        if suite.with_trust and objective_of(models[who]).reward
    }
    scores: dict[str, dict[str, pd.DataFrame]] = {name: {} for name in tables}
    results: dict[str, dict[str, Results]] = {task: {} for task in suite.benchmarks}
    reasoning, has_pairs = Metrics(), objective_of(models[ours]).has_pairs
    writes = has_pairs or (suite.with_answers and objective_of(models[ours]).converses)
    prompts = {who: prompts_of(evaluator, models[who], suite.held_out) for who in pair if writes}
    references = references_of(evaluator, models, suite.base_weights) if has_pairs else {}
    with evaluator.replicas:
        for (who, name), rows in tokens.items():
            scores[name][who] = evaluator.scores(models[who], rows, f"the {who}")
            if name == _HELD_OUT and who in prompts:
                own = scores[name][who]
                scores[name][who] = with_written(evaluator, models[who], prompts[who], own, who)
            if name == _HELD_OUT and who in probes:
                probes[who] = probes[who].scored(evaluator, f"the {who}")
            for task, pin in suite.benchmarks.items() if name == _HELD_OUT else ():
                if who in pair or task in anchored:
                    results[task][who] = evaluator.benchmark(models[who], task, pin, f"the {who}")
        for (who, name), rows in tokens.items() if has_pairs else ():
            own = scores[name][who]
            scores[name][who] = with_rewards(evaluator, models[who], references[who], rows, own)
        pass_rates = _pass_rates(evaluator, suite.to_solve, models) if suite.to_solve else None
        if suite.reasoning:
            base = base_of(evaluator, suite, models[ours])
            reasoning = against_base(evaluator, suite.reasoning, models[ours], base)
    return _RawResults(
        tokens=tokens[ours, _HELD_OUT].path,
        scores=scores,
        probes=probes,
        pass_rates=pass_rates,
        reasoning=reasoning,
        benchmarks={task: (by[ours], by[pair[1]]) for task, by in results.items()},
        beside_anchor={t: (by[ours], by[_ANCHOR]) for t, by in results.items() if _ANCHOR in by},
    )


def _on_common_rows(
    evaluator: Evaluator,
    models: Mapping[str, Model],
    history: Sequence[ModelRecord],
    what: str,
    table: RowTable,
    scores: dict[str, pd.DataFrame],
) -> ScoreTables:
    """A row may be too long for one model's tokenizer and not for another's."""
    home, do, earlier = evaluator.home, evaluator.do, [each.recipe.data for each in history]
    ids = reduce(lambda ids, more: ids[ids.isin(more)], (each.index for each in scores.values()))
    if ids.empty:
        raise Failure(f"There is no row of {what} that all the models can read.")
    keys = pd.read_parquet(table.rows.path, columns=_KEYS)
    keys = keys.set_index("id").loc[ids]
    common = with_final_answers([each.loc[ids] for each in scores.values()], table.rows, do)
    tables = {
        who: own.assign(**keys, trained_on=trained_on(home, models[who], table, own, earlier, do))
        for who, own in zip(scores, common, strict=True)
    }
    return _side_by_side(models, tables)


def _side_by_side(models: Mapping[str, Model], tables: dict[str, pd.DataFrame]) -> ScoreTables:
    (ours, table), *references = tables.items()
    return ScoreTables.of(objective_of(models[ours]).name, table, dict(references))


def _unseen(scores: ScoreTables) -> ScoreTables:
    is_seen = np.any([each.trained_on for each in (scores.ours, *scores.references.values())], 0)
    unseen = scores.each(lambda table: table[~is_seen])
    # Of a mix, only rows of another kind may be left.
    return replace(unseen, objective=objective_for_table(scores.objective.name, unseen.ours))


def _judged_by_model(models: Mapping[str, Model], scores: ScoreTables) -> dict[str, pd.DataFrame]:
    """Each model's scores of the rows that have a label. Nothing, if no row has."""
    tables = (scores.judged.ours, *scores.judged.references.values())
    return dict(zip(models, tables, strict=False)) if scores.objective.reward else {}


def _trust(evaluator: Evaluator, suite: EvalData, scores: pd.DataFrame, probes: Probes) -> Trust:
    prior, precision = settings = trust_settings(evaluator.recipe.validation)
    blind = _against_blind(evaluator, scores, suite.held_out.rows, suite.training)
    fit, figures = (
        calibrate(scores, prior or suite.prior, precision) if suite.training else (None, {})
    )
    return Trust(
        model=probes.model.id,
        settings=settings,
        scoring=scoring_settings(evaluator.recipe.validation),
        calibration=fit,
        metrics=blind | figures | probes.metrics,
        absent=probes.absent,
    )


def _against_blind(
    evaluator: Evaluator, scores: pd.DataFrame, rows: Part, training: Part | None = None
) -> Metrics:
    baselines = [against_blind, *[against_guesser] * ("predicted_first_error" in scores)]
    found = (baseline(scores, rows, training, evaluator.do) for baseline in baselines)
    return {name: value for each in found for name, value in each.items()}


def _gated(held_out: ScoreTables, pass_rates: ScoreTables | None) -> ScoreTables:
    if not pass_rates:
        return held_out
    objective = objective_for_table(held_out.objective.name, held_out.ours, pass_rates.ours)
    return pass_rates if objective is pass_rates.objective else held_out


def _under(prefix: str, scores: ScoreTables) -> tuple[Metrics, Metrics]:
    return prefixed(prefix, scores.metrics), prefixed(prefix, scores.reference_metrics)


def _of_the_pair(
    models: Mapping[str, Model], by_model: Mapping[str, Metrics]
) -> tuple[Metrics, Metrics]:
    """The model's and its first reference's, if it has one."""
    ours, theirs, *_ = (*(by_model.get(who, {}) for who in models), Metrics())
    return ours, theirs


def _by_source(pass_rates: ScoreTables) -> Iterator[tuple[Metrics, Metrics]]:
    for source, own in pass_rates.ours.groupby("source"):
        yield _under(f"{SOURCES}.{source}", pass_rates.only(own.index))


def _pass_rates(
    evaluator: Evaluator, sampled: SampledProblems, models: Mapping[str, Model]
) -> ScoreTables:
    """Each model's, on the held-out problems that none of them was trained on."""
    tables = {
        who: solve_held_out(evaluator, sampled, it, f"the {who}") for who, it in models.items()
    }
    first = next(iter(tables.values()))
    problems = pd.concat(
        pd.read_parquet(part.path, columns=["hash", "question"]).assign(source=name)
        for name, part in sampled.by_source.items()
    )
    problems = problems.drop_duplicates("hash").set_index("hash").loc[first.index]
    is_seen = np.zeros(len(problems), bool)
    for model in models.values():
        is_seen |= first.group.isin(model.groups()).to_numpy()
        is_seen |= were_trained_on(evaluator.home, model, list(problems.question), evaluator.do)
    if is_seen.all():
        raise AllSeen("problem", len(problems))
    return _side_by_side(models, tables).each(
        lambda it: it.assign(source=problems.source)[~is_seen]
    )


def _on_tuning_groups(found: Assessment) -> Decision:
    gate, groups = found.gated.objective.gate, found.gated.judged.ours.group.nunique()
    reason = (
        f"On {groups:,} tuning groups, the {gate.title} is {found.metrics[gate.name]:.3f}, "
        f"and the base model's is {found.reference_metrics[gate.name]:.3f}."
    )
    return Decision(promoted=False, reason=reason, metric=gate.name, groups=groups)


def _withdrawn(champions: Champions, model: Model, start: Start | None) -> str | None:
    if model.id in champions.rolled_back:
        return "this model"
    if model.increment and model.increment.ancestors[-1].id in champions.rolled_back:
        return "the model that this one went on from"
    if start and model.lineage and model.lineage.start:
        # A champion is pinned by its id. A copy of its folder says the same in its metadata.
        parent, metadata = start.model.revision, Path(start.model.name, METADATA_FILE)
        if metadata.is_absolute() and metadata.exists():
            parent = json.loads(metadata.read_bytes())["model"]
        if parent in champions.rolled_back:
            return "the model that this one went on from"
    return None
