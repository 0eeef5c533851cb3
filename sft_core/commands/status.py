"""`sft status`: each recipe's champion, last outcome and next run. It needs no server."""

from datetime import UTC, datetime, timedelta
from typing import Any

from sft_core.base.frozen import Frozen
from sft_core.operations.progress import stalled_since
from sft_core.operations.schedules import ScheduledRecipe, read_schedules
from sft_core.store import Home
from sft_core.store.champions import read_champions
from sft_core.store.runs import Metrics, Published, RunRecord, all_runs

_GRACE = timedelta(minutes=10)


class ChampionStatus(Frozen):
    id: str
    tag: str
    run: str
    promoted: datetime
    metrics: Metrics
    published: Published | None


class LastRun(Frozen):
    id: str
    state: str
    outcome: str
    started: datetime
    error: str | None
    waiting: str | None


class Stall(Frozen):
    """A run whose process is alive but makes no progress."""

    run: str
    step: str | None
    since: datetime
    waiting: str | None


class Status(Frozen):
    recipe: str
    line: str
    """The track: the series of runs that compete for one champion."""
    sources: tuple[str, ...]
    """The model and the data of its last run, by which a reader can tell side runs apart."""
    champion: ChampionStatus | None
    last_run: LastRun | None
    next_run: datetime | None
    paused: bool
    """Whether its schedule is switched off in Prefect."""
    overdue: bool
    stalled: Stall | None
    healthy: bool


def statuses(home: Home, now: datetime | None = None) -> list[Status]:
    records = [record for record in all_runs(home) if not record.is_trial]
    expected = {each.line: each for each in read_schedules(home)}
    recipes = {each.line: each.recipe for each in expected.values()}
    recipes |= {record.line or record.recipe: record.recipe for record in records}
    return [
        _status(home, recipe, track, records, expected.get(track), now or datetime.now(UTC))
        for track, recipe in sorted(recipes.items())
    ]


def _status(
    home: Home,
    recipe: str,
    track: str,
    records: list[RunRecord],
    expected: ScheduledRecipe | None,
    now: datetime,
) -> Status:
    of_recipe = [record for record in records if record.recipe == recipe]
    runs = [record for record in of_recipe if (record.line or recipe) == track]
    last, whole = _last_run(runs), [run for run in runs if not run.is_partial]
    due = expected.next_after(whole[0].started if whole else expected.since) if expected else None
    overdue = due is not None and now > due + _GRACE
    # A side run that failed long ago must not keep the whole host unhealthy.
    matters = (last and last.line == recipe) or expected or last in of_recipe[:1]
    failed = last is not None and last.state == "failed" and bool(matters)
    settings = next((run.settings for run in runs if run.settings), None)
    champion = read_champions(home, track).current
    shown = ChampionStatus.model_validate(champion, from_attributes=True) if champion else None
    stalls = (
        Stall(run=run.id, step=run.step, since=since, waiting=run.waiting)
        for run in runs
        if (since := stalled_since(home, run, now))
    )
    stalled = next(stalls, None)
    return Status(
        recipe=recipe,
        line=track,
        sources=_sources(settings) if settings else (),
        champion=shown,
        last_run=LastRun.model_validate(last, from_attributes=True) if last else None,
        next_run=due if overdue or not expected else expected.next_after(now),
        paused=bool(expected and expected.is_paused),
        overdue=overdue,
        stalled=stalled,
        healthy=not (failed or overdue or stalled),
    )


def _last_run(runs: list[RunRecord]) -> RunRecord | None:
    """The newest that says how the track is doing. A night that was lost to another run does until
    that one ends. A run with `until` does not make up for a whole one that failed."""
    going = {run.id for run in runs if run.state == "running"}
    runs = [
        run
        for run in runs
        if not run.skipped_for or (run.state == "failed" and run.skipped_for in going)
    ]
    whole = next((run for run in runs if not run.is_partial), None)
    return whole if whole and whole.state == "failed" else next(iter(runs), None)


def _sources(settings: dict[str, Any]) -> tuple[str, ...]:
    sources = (settings["data"], *settings["data"].get("sources", {}).values())
    return (settings["model"]["name"], *(path for each in sources for path in each["path"]))
