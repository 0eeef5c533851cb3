"""The `publish`, `notify`, `keep` and `schedule` sections of a recipe.

A cron expression is parsed here alone, for the recipe's check, `sft status` and Prefect. Prefect's
own parser reads some forms differently: to it, the hour `2-2` is every hour. So it is given plain
lists, which leave nothing to interpret.
"""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal, get_args
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import BeforeValidator, Field, field_validator

from sft_core.base.frozen import Described
from sft_core.config.settings.types import Count, Name, Positive, Whole, listed, omitted_if

WEBHOOK_VARIABLE = "SFT_WEBHOOK_URL"

GgufType = Literal[
    "F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_1", "Q5_K_M", "Q5_K_S", "Q5_0", "Q4_1", "Q4_K_M",
    "Q4_K_S", "IQ4_NL", "Q4_0", "IQ4_XS", "Q3_K_L", "Q3_K_M", "IQ3_M", "Q3_K_S", "IQ3_S", "Q2_K",
    "TQ2_0", "TQ1_0", "Q1_0",
]  # fmt: skip
"""From the finest to the coarsest. llama.cpp's others need an importance matrix."""
GGUF_TYPES: tuple[str, ...] = get_args(GgufType)
UNQUANTIZED = GGUF_TYPES[:3]

_LONGEST_CLOCK_CHANGE = timedelta(hours=2)


def _in_capitals(types: Any) -> list[str]:
    return list(dict.fromkeys(str(each).upper() for each in listed(types or [])))


class PublishSettings(Described):
    repo_id: Annotated[str, Field(pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$")] | None = None
    """The Hub repository to upload to, as `owner/name`."""
    to: Annotated[Name | None, omitted_if(None)] = None
    """A folder or URL to publish to, such as `s3://bucket/verifier`."""
    private: bool = True
    """Create the repository as private, and refuse a first upload to a public one."""
    license: Annotated[str, Field(pattern=r"^[\w.+-]+$")] | None = None
    """The model card's licence, such as `apache-2.0`. By default, the card keeps the one it has."""
    merge: bool = False
    """Publish the base model with the adapter merged into it."""
    gguf: Annotated[tuple[GgufType, ...], BeforeValidator(_in_capitals), omitted_if(())] = ()
    """The types of the GGUF files to publish beside the model. Each is validated by llama.cpp."""

    @property
    def places(self) -> list[str]:
        return list(filter(None, (self.repo_id, self.to)))


class NotifySettings(Described):
    webhook_env: Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")] | None = WEBHOOK_VARIABLE
    """The environment variable that holds the URL of the webhook to notify when a run ends."""


class KeepSettings(Described):
    runs: Count | None = 3
    """The number of distinct recent runs of a track that keep their outputs and checkpoints."""
    days: Positive | None = 30
    """The number of days for which a recent run keeps its outputs and checkpoints."""
    champions: Whole | None = 3
    """The number of earlier champions to keep, so that `sft rollback` can restore them."""


class Schedule(Described):
    cron: str
    """When `sft serve` starts a run, as a five-field cron expression such as `0 2 * * *`."""
    timezone: str = "UTC"
    """The IANA time zone of `schedule.cron`, such as `Europe/Paris`."""

    @field_validator("cron")
    @classmethod
    def _is_cron(cls, cron: str) -> str:
        try:
            CronSim(cron, datetime.now())
        except CronSimError as error:
            raise ValueError(f"is not a cron expression such as '0 2 * * *': {error}") from None
        if len(cron.split()) != 5:
            raise ValueError("should have five fields, such as '0 2 * * *'")
        return cron

    @field_validator("timezone")
    @classmethod
    def _is_zone(cls, zone: str) -> str:
        if zone != "UTC" and zone not in available_timezones():
            raise ValueError("is not a time zone such as Europe/Paris")
        return zone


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
