"""A sweep: what is to be trained, on how many devices, and which trial is the best.

The best is picked on *tuning groups*: training groups that every trial holds out. The gate's rows
stay unseen, or the luckiest trial would win there too. Nothing here needs Prefect.
"""

import logging
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sft_core.base.digests import digest_of
from sft_core.base.errors import BadInput, Failure, excerpt
from sft_core.base.frozen import Frozen
from sft_core.base.locations import write_atomically
from sft_core.base.private_urls import concealed
from sft_core.config.layers import merge, nest, value_at
from sft_core.config.recipe import Request, Resolved, as_yaml, parse_assignments
from sft_core.data.balance import GATE_HASHES
from sft_core.evaluation.evaluate import BASE, CANDIDATE, base_of, evaluate
from sft_core.evaluation.scoring import Evaluator
from sft_core.experiments.past_run import PastRun, common_scoring, load_past_run
from sft_core.experiments.report import sweep_page
from sft_core.experiments.results import SweepResult, TrialResult
from sft_core.host.child import call_in_child
from sft_core.host.devices import this_host, training_nodes
from sft_core.memory.memory_profile import try_profile
from sft_core.objectives.base import GateMetric, Objective
from sft_core.operations.run_report import named_options
from sft_core.pipeline import preflight
from sft_core.pipeline.lazy_steps import LazySteps
from sft_core.pipeline.model_refs import model_of_run
from sft_core.pipeline.pins import Pins, asked_for, pin_all
from sft_core.pipeline.plan import Planner
from sft_core.pipeline.tracks import resolve_in
from sft_core.store import Do, Home, Work
from sft_core.store.champions import read_champions
from sft_core.store.gc import without_gc
from sft_core.store.runs import REPORT, RunKeys, all_runs, read_run
from sft_core.store.sweeps import SweepRecord, sweep_file
from sft_core.training.checkpoints import complete_steps
from sft_core.training.job import forecast_for, longest_allowed

log = logging.getLogger(__name__)

Tries = Mapping[str, Sequence[Any]]

_TUNING = "data.tuning"
_NOT_TO_TRY = {
    _TUNING: "picks the rows on which trials are compared",
    "train.processes": "does not change the model, so every trial would give the same one",
}
_MOST_TRIALS = 1000
_MOST_TUNING = 0.2
_RISK = 0.05


class Trial(Frozen):
    """One run of a sweep, with one combination of the values to try."""

    number: int
    settings: dict[str, Any]
    """Its value of each key that is tried."""
    request: Request
    resolved: Resolved

    @property
    def name(self) -> str:
        return ", ".join(_assignments(self.settings))

    @property
    def identity(self) -> str:
        return _identity_of(self.resolved.recipe.model_dump(mode="json"))

    def with_settings(self, home: Home, settings: Mapping[str, Any]) -> "Trial":
        request = _with(self.request, settings)
        return self.but(request=request, resolved=resolve_in(home, request))


class Sweep:
    """A sweep's trials. Making one checks their settings, and pins the data once for all."""

    def __init__(self, home: Home, request: Request, tries: Tries) -> None:
        self.home, self._request, self.trials = home, request, trials_of(home, request, tries)
        self.id = digest_of(sorted(trial.identity for trial in self.trials))[:16]
        self._pins: dict[str, Pins] = {}
        for trial in self.trials:
            try:
                self.pins_of(trial).data_source(trial.resolved.recipe)
            except BadInput as error:
                raise BadInput(f"With {trial.name}: {error}") from None
        if any(key.startswith("train.extra") or key == "train" for key in tries):
            extras = [trial.resolved.recipe.train.extra for trial in self.trials]
            call_in_child("sft_core.training.arguments:check_extras", extras)

    def pins_of(self, trial: Trial) -> Pins:
        recipe = trial.resolved.recipe
        # Whether training can go on from the champion depends on the adapter's shape.
        key = asked_for(recipe) + (recipe.lora.model_dump_json() if recipe.train.init_from else "")
        if key not in self._pins:
            self._pins[key] = pin_all(self.home, trial.resolved)
        return self._pins[key]

    def finished(self) -> dict[int, str]:
        """By trial, an earlier run that has the model which its settings and data would give."""
        runs = [run for run in all_runs(self.home) if run.is_trial and run.state == "completed"]
        earlier = SweepRecord.at(sweep_file(self.home, self.id))
        runs.sort(key=lambda run: (bool(earlier and run.id in earlier.runs), run.started))
        by_model = {(_identity_of(run.settings or {}), run.model): run for run in runs}
        found = {}
        for trial in self.trials if runs else ():
            trained = Planner(self.home, trial.resolved, self.pins_of(trial))["train"]
            run = by_model.get((trial.identity, trained.folder / "model"))
            if run and run.metrics and load_past_run(self.home, run.id).pins == self.pins_of(trial):
                found[trial.number] = run.id
        return found

    def placed(self, trials: list[Trial]) -> tuple[list[Trial], int]:
        """The trials, each with its number of processes, and how many of them run at a time."""
        begun = self._with_checkpoints()
        trials = [
            trial.with_settings(self.home, {"train.processes": begun[trial.identity]})
            if trial.identity in begun
            else self._on_its_share(trial, len(trials))
            for trial in trials
        ]
        sections = [trial.resolved.recipe.train for trial in trials]
        hosts = [training_nodes(train)[0] for train in sections if not train.hostfile]
        return trials, max((len(host.slots) // host.processes for host in hosts), default=1)

    def result(self, runs: Mapping[int, str]) -> SweepResult:
        """`runs` has each trial's run, finished or failed."""
        records = {trial.number: read_run(self.home, runs[trial.number]) for trial in self.trials}
        if not (scored := [it for it in records.values() if it.state == "completed"]):
            error = BadInput if records[1].exit_status == BadInput.exit_status else Failure
            raise error(f"Every trial failed. The first, run {runs[1][:8]}: {records[1].error}")
        with without_gc() as (home, do):
            past_runs = [load_past_run(home, record.id) for record in scored]
            objective, scores, bases = _scores_of(home, do, past_runs)
            best = best_of(objective.gate, scores)
            tied, base = tied_with(objective.gate, best, scores), bases[best]
            trials = {runs[trial.number]: trial for trial in self.trials}
            result = SweepResult(
                id=self.id,
                recipe=scored[0].recipe,
                best=best,
                runs=tuple(
                    TrialResult(
                        id=run,
                        settings=trial.settings,
                        metrics=objective.metrics(scores[run]) if run in scores else {},
                        tied_with_best=run in tied,
                        error=records[trial.number].error,
                    )
                    for run, trial in trials.items()
                ),
                metric=objective.gate.name,
                groups=base.group.nunique(),
                reference=objective.metrics(base),
                beats_base=_beats(objective.gate, scores[best], base, len(scores)),
                command=command_to_train(home, self._request, trials[best]),
                page=sweep_file(home, self.id).with_name(REPORT),
            )
            result.page.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(result.page, sweep_page(result, past_runs))
        return result

    def _with_checkpoints(self) -> dict[str, int | None]:
        """The `train.processes` of each half-trained trial, which it needs again to go on."""
        found = {}
        for run in reversed(all_runs(self.home)):
            key = RunKeys.of(self.home, run.id).keys.get("train") if run.is_trial else None
            if key and run.settings and complete_steps(self.home.work(key.digest)):
                found[_identity_of(run.settings)] = run.settings["train"]["processes"]
        return found

    def _on_its_share(self, trial: Trial, trials: int) -> Trial:
        """Trials side by side lose no time to communication, so each gets an even share of the
        free devices, or as many more as it needs to fit. The recipe's own choice stands."""
        home, recipe, model = self.home, trial.resolved.recipe, self.pins_of(trial).model
        host = this_host(recipe.train)
        if recipe.train.processes or recipe.train.hostfile or host.processes == 1:
            return trial
        free = sum(not home.is_locked(host.lock(slot)) for slot in host.slots)
        if profile := try_profile(home, recipe, model, partial(Work.do, home=home)):
            for count in range(max(1, (free or host.processes) // trials), host.processes):
                shared = trial.with_settings(home, {"train.processes": count})
                row = longest_allowed(recipe, profile)
                if (
                    forecast_for(home, shared.resolved.recipe, model, profile, row).verdict
                    == "fits"
                ):
                    return shared
        return trial


def parse_tries(options: Sequence[str]) -> dict[str, list[Any]]:
    """Turn `--try a.b=1,2` into `{"a.b": [1, 2]}`. The list may be in brackets."""
    tries = {}
    for option in options:
        key, _, text = (part.strip() for part in option.partition("="))
        if not (key and text):
            raise BadInput(f"--try takes KEY=LIST, such as train.epochs=1,2, not {option!r}.")
        if key in tries:
            raise BadInput(f"--try names {key} twice. Give all its values in one list.")
        try:
            values = value_at(parse_assignments([f"{key}=[{text}]"]), tuple(key.split(".")))
        except BadInput:
            raise BadInput(
                f"--try {key}: {excerpt(text)} is not a list of YAML values. Quote any text that "
                "has a comma, a colon or a bracket in it."
            ) from None
        tries[key] = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    return tries


def trials_of(home: Home, request: Request, tries: Tries) -> list[Trial]:
    """Raises `BadInput` if any combination is not a recipe that this machine can train."""
    _check_shape(tries)
    trials: dict[str, Trial] = {}
    for number, values in enumerate(product(*tries.values()), start=1):
        settings = concealed(dict(zip(tries, values, strict=True)))
        try:
            trial = _trial(home, request, number, settings)
        except BadInput as error:
            raise BadInput(f"With {', '.join(_assignments(settings))}: {error}") from None
        key = digest_of(trial.resolved.recipe.model_dump(mode="json"))
        if (twin := trials.setdefault(key, trial)) is not trial:
            raise BadInput(f"{twin.name} and {trial.name} are the same settings. Leave one out.")
    return list(trials.values())


def _check_shape(tries: Tries) -> None:
    if not tries:
        raise BadInput("A sweep needs values to try, such as --try train.epochs=1,2.")
    for key, values in tries.items():
        if not isinstance(values, list | tuple) or not values:
            raise BadInput(f"{key} needs a list of values to try, not {excerpt(values)}.")
    for key in tries.keys() & _NOT_TO_TRY:
        raise BadInput(f"{key} {_NOT_TO_TRY[key]}. Use --set for it.")
    if (count := math.prod(map(len, tries.values()))) > _MOST_TRIALS:
        raise BadInput(f"That is {count:,} trials, and the limit is {_MOST_TRIALS:,}.")


def _trial(home: Home, request: Request, number: int, settings: dict[str, Any]) -> Trial:
    request = _with(request, settings)
    trial = Trial(
        number=number, settings=settings, request=request, resolved=resolve_in(home, request)
    )
    preflight.check_machine(recipe := trial.resolved.recipe)
    share = recipe.data.tuning or min(recipe.data.holdout, _MOST_TUNING)
    return trial.with_settings(home, {_TUNING: share, "notify.webhook_env": None})


def _identity_of(settings: dict[str, Any]) -> str:
    """The number of processes is left out, as a sweep chooses it by the devices that are free."""
    return digest_of(merge(settings, {"train": {"processes": None}}))


def command_to_train(home: Home, request: Request, trial: Trial) -> str:
    """The `sft run` that trains with the trial's settings on all the rows, and faces the gate."""
    request = _with(request, trial.settings)
    settings = dict(_dotted(request.overrides or {}))
    settings.pop(_TUNING, None)
    if resolve_in(home, _with(request.but(overrides=None), settings)).recipe.data.tuning:
        settings[_TUNING] = None
    words = ["sft", "run", *named_options(request.model_dump())]
    return shlex.join([*words, *(w for each in _assignments(settings) for w in ("--set", each))])


def _with(request: Request, settings: Mapping[str, Any]) -> Request:
    """A key that is tried wins over an option such as `--model`."""
    overrides = request.overrides or {}
    for key, value in settings.items():
        overrides = merge(overrides, nest(key.split("."), value))
    options = {"model.name": "model", "data.path": "data"}
    return request.but(overrides=overrides, **{options[k]: None for k in options if k in settings})


def _dotted(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A mapping stays whole if `--set` could not spell one of its keys, such as `meta.kind`."""
    for name, value in settings.items():
        if value and isinstance(value, dict) and all(str(key).isidentifier() for key in value):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _assignments(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={as_yaml(value)}" for key, value in settings.items()]


class _TrialScores(NamedTuple):
    """Tables of scores by run, all on the same rows in the same order."""

    objective: Objective
    trials: dict[str, pd.DataFrame]
    bases: dict[str, pd.DataFrame]
    """Those of each trial's base model."""


def _scores_of(home: Home, do: Do, runs: Sequence[PastRun]) -> _TrialScores:
    """Every model is scored on the first trial's tuning groups. Unless the trials differ in their
    data, each has done that itself, and no model is loaded."""
    steps = [LazySteps(home, it.resolved, do, until="balance", pin=it.pins) for it in runs]
    recipe = runs[0].resolved.recipe
    suite = steps[0]["grade"].suite(recipe, steps[0]["balance"]).held_out_only()
    evaluator = Evaluator(home, common_scoring(recipe, runs), do)
    history = read_champions(home, runs[0].resolved.champions_track).history
    scored = {}
    for run in runs:
        model = model_of_run(home, run.record, do)
        pair = {CANDIDATE: model, BASE: base_of(evaluator, suite, model)}
        scored[run.record.id] = evaluate(evaluator, suite, pair, history).gated.judged
    common = reduce(pd.Index.intersection, (each.ours.index for each in scored.values()))
    objective, first = (
        scored[runs[0].record.id].objective,
        scored[runs[0].record.id].ours.loc[common],
    )
    # With another split, a tuning row of the first trial may be one of another trial's gate.
    gates = np.concatenate([np.load(it["balance"].folder / "rows" / GATE_HASHES) for it in steps])
    first = first[~first.index.isin(gates) & ~first.group.isin(gates)]
    if first.group.nunique() < 2:
        raise Failure(
            "The trials cannot be compared: of the first one's tuning groups, too few are unused "
            "by all the others. Try settings that leave the split as it is."
        )
    return _TrialScores(
        objective,
        trials={run: each.ours.loc[first.index] for run, each in scored.items()},
        bases={run: each.theirs.loc[first.index] for run, each in scored.items()},
    )


def best_of(gate: GateMetric, scores: Mapping[str, pd.DataFrame]) -> str:
    """The best in the gate's metric. Of equals, the one with the lowest loss."""
    first = next(iter(scores.values()))

    def merit(run: str) -> tuple[float, float]:
        own = scores[run]
        loss = own.loss.sum() / own.bytes.sum() if "loss" in own else 0
        return round(gate.gain(own, first).value, 12), -loss

    return max(scores, key=merit)


def tied_with(gate: GateMetric, best: str, scores: Mapping[str, pd.DataFrame]) -> list[str]:
    """The trials that the paired test cannot tell from the best."""
    others = [run for run in scores if run != best]
    return [run for run in others if not _beats(gate, scores[best], scores[run], len(others))]


def _beats(gate: GateMetric, best: pd.DataFrame, other: pd.DataFrame, comparisons: int) -> bool:
    """As the best was picked from several, the risk is shared out, by Bonferroni's rule."""
    return gate.gain(best, other).lower(1 - _RISK / comparisons) > 0
