"""The `publish`, `notify`, `keep` and `schedule` sections of a recipe."""

from datetime import datetime
from typing import Annotated
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from pydantic import Field, field_validator

from sft_core.base.frozen import Described
from sft_core.config.settings.types import Count, Positive, Whole

WEBHOOK_VARIABLE = "SFT_WEBHOOK_URL"


class PublishSettings(Described):
    repo_id: Annotated[str, Field(pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$")] | None = None
    """The Hub repository to upload to, as `owner/name`. Without one, promotion is only local."""
    private: bool = True
    """Create the repository as private, and refuse a first upload to a public one."""
    license: Annotated[str, Field(pattern=r"^[\w.+-]+$")] | None = None
    """The model card's licence, such as `apache-2.0`. By default, the card keeps the one it has."""
    merge: bool = False
    """Publish the base model with the adapter merged into it: to the repository, or to a folder."""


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
