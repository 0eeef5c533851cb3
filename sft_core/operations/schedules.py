"""The schedules last served or deployed, so that `sft status` sees a missed run with no server."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from sft_core.base.frozen import Document, Frozen
from sft_core.config import cron
from sft_core.config.recipe import Resolved
from sft_core.config.settings import Schedule
from sft_core.store import Home


class ScheduledRecipe(Frozen):
    recipe: str
    line: str
    schedule: Schedule | None
    since: datetime
    pool: str | None

    def next_after(self, moment: datetime) -> datetime | None:
        if not self.schedule:
            return None
        return cron.next_after(self.schedule.cron, self.schedule.timezone, max(moment, self.since))


class Schedules(Document):
    expected: tuple[ScheduledRecipe, ...] = ()


def read_schedules(home: Home) -> tuple[ScheduledRecipe, ...]:
    return Schedules.load(_file(home)).expected if _file(home).exists() else ()


def save_schedules(home: Home, recipes: Sequence[Resolved], pool: str | None) -> None:
    """Record schedules. `sft serve` replaces all that it served before; a pool keeps its others."""
    names, now = {each.recipe.name for each in recipes}, datetime.now(UTC)
    with home.lock("schedules"):
        before = read_schedules(home)
        began = {(each.line, each.schedule): each.since for each in before}
        expected = [each for each in before if each.recipe not in names and (pool or each.pool)]
        for each in recipes:
            name, track, schedule = each.recipe.name, each.track, each.recipe.schedule
            since = began.get((track, schedule), now)
            expected.append(
                ScheduledRecipe(recipe=name, line=track, schedule=schedule, since=since, pool=pool)
            )
        Schedules(expected=tuple(expected)).save(_file(home))


def _file(home: Home) -> Path:
    return home.root / "schedules.json"
