"""The schedules last served or deployed, so that `sft status` sees a missed run with no server."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from sft_core.base.errors import Failure
from sft_core.base.frozen import Document, Frozen
from sft_core.config.recipe import Resolved
from sft_core.config.settings import Schedule, operations
from sft_core.store import Home


class InPrefect(Frozen):
    """What someone has made of a recipe's schedule in Prefect: paused it, or else edited it."""

    paused: bool = False
    next_run: datetime | None = None


class ScheduledRecipe(Frozen):
    recipe: str
    line: str
    schedule: Schedule | None
    since: datetime
    pool: str | None
    in_prefect: InPrefect | None = None

    @property
    def is_paused(self) -> bool:
        return bool(self.in_prefect and self.in_prefect.paused)

    def next_after(self, moment: datetime) -> datetime | None:
        if self.in_prefect:
            return self.in_prefect.next_run
        if not self.schedule:
            return None
        return operations.next_after(
            self.schedule.cron, self.schedule.timezone, max(moment, self.since)
        )


class Schedules(Document):
    expected: tuple[ScheduledRecipe, ...] = ()


def read_schedules(home: Home) -> tuple[ScheduledRecipe, ...]:
    try:
        return Schedules.load(_file(home)).expected
    except FileNotFoundError:
        return ()
    except ValueError:
        raise Failure(f"{_file(home)} is damaged. Delete it, and serve or deploy again.") from None


def save_schedules(home: Home, recipes: Sequence[Resolved], pool: str | None) -> None:
    """Record schedules. `sft serve` replaces all that it served before; a pool keeps its others.
    What is paused stays so."""
    names, now = {each.recipe.name for each in recipes}, datetime.now(UTC)
    with home.lock("schedules"):
        before = read_schedules(home)
        began = {(it.line, it.schedule): it.since for it in before if not it.in_prefect}
        paused = {each.recipe: each.in_prefect for each in before if each.is_paused}
        expected = [each for each in before if each.recipe not in names and (pool or each.pool)]
        for each in recipes:
            name, track, schedule = each.recipe.name, each.track, each.recipe.schedule
            since = began.get((track, schedule), now)
            it = ScheduledRecipe(recipe=name, line=track, schedule=schedule, since=since, pool=pool)
            expected.append(it.but(in_prefect=paused.get(name) if schedule else None))
        Schedules(expected=tuple(expected)).save(_file(home))


def note_change(home: Home, recipe: str, in_prefect: InPrefect | None) -> None:
    """None says that the recipe's own schedule is in force again. No earlier night was missed."""
    with home.lock("schedules"):
        expected = (
            each.but(in_prefect=in_prefect, since=datetime.now(UTC))
            if each.recipe == recipe
            else each
            for each in read_schedules(home)
        )
        Schedules(expected=tuple(expected)).save(_file(home))


def paused_recipes(home: Home) -> set[str]:
    return {each.recipe for each in read_schedules(home) if each.is_paused}


def _file(home: Home) -> Path:
    return home.root / "schedules.json"
