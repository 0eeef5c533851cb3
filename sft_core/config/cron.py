"""Parses cron expressions in one way for the recipe's check, `sft status` and Prefect.

Prefect's own parser reads some forms differently: to it, the hour `2-2` is every hour. So it is
given plain lists, which leave nothing to interpret.
"""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from cronsim import CronSim

_LONGEST_CLOCK_CHANGE = timedelta(hours=2)


def spelled_out(cron: str) -> str:
    """Rewrite each field as `*` or a list. Raises `ValueError` if Prefect cannot schedule it."""
    times = _wall_times(cron, datetime.now())
    days, weekdays = set(times.days), set(map(_weekday, times.weekdays))
    if CronSim.LAST_WEEKDAY in days:
        raise ValueError("has LW, which Prefect cannot schedule. L is the month's last day")
    if not times.day_and and (days >= set(range(1, 32)) or weekdays >= set("0123456")):
        days, weekdays = set(range(1, 32)), set("0123456")
    is_nth_weekday = [isinstance(each, tuple) for each in times.weekdays]
    if any(is_nth_weekday) and not (all(is_nth_weekday) and times.day_and):
        raise ValueError(
            "has a weekday with # or L beside other days, which Prefect cannot schedule"
        )
    fields = (
        _field(times.minutes, range(60)),
        _field(times.hours, range(24)),
        _field(("L" if day == CronSim.LAST else day for day in days), range(1, 32)),
        _field(times.months, range(1, 13)),
        _field(weekdays, range(7)),
    )
    return " ".join(fields)


def next_after(cron: str, timezone: str, moment: datetime) -> datetime | None:
    """The next scheduled time. As in Prefect, a time that daylight saving repeats fires only the
    first time, and a time that it skips fires later, by as much as the clocks went forward."""
    zone = ZoneInfo(timezone)
    start = moment.astimezone(zone).replace(tzinfo=None) - _LONGEST_CLOCK_CHANGE
    instants = (wall.replace(tzinfo=zone).astimezone(UTC) for wall in _wall_times(cron, start))
    return next((each.astimezone(zone) for each in instants if each > moment), None)


def _wall_times(cron: str, start: datetime) -> CronSim:
    times = CronSim(cron, start)
    # If day and weekday are both restricted, either may match. cronsim treats `*/2` as `*` here.
    times.day_and = bool({"*", "*/1"} & {cron.split()[2], cron.split()[4]})
    return times


def _weekday(item: int | tuple[int, int]) -> str:
    if isinstance(item, int):
        return str(item % 7)
    day, nth = item
    return f"L{day % 7}" if nth == CronSim.LAST else f"{day % 7}#{nth}"


def _field(values: Iterable[Any], every: range) -> str:
    words = set(map(str, values))
    in_order = sorted(words, key=lambda word: word.zfill(2) if word.isdecimal() else word)
    return "*" if words >= set(map(str, every)) else ",".join(in_order)
