"""`sft status` expects a run just when Prefect starts one."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from prefect.server.schemas.schedules import CronSchedule

from deployments.deploy import deployment_for
from sft_core.base.errors import BadInput
from sft_core.config.recipe import Request, resolve
from sft_core.config.settings.operations import next_after, spelled_out

FIELDS = (
    "0 30 */20 5/25 5-5 59/2 10-50/30 *",
    "2 1-3 */5 23/2 2-2 0 *",
    "* * * L 1,L */2 */1 1-31 15 31/2 1-7",
    "* * * jan-mar */3 12/2",
    "* * * 5L 1#2 1#1,3#2 7 5-7 0-6 */2 1/2 mon-fri sun-sun",
)
CHANGES_OF_CLOCKS = (
    ("Europe/Paris", datetime(2027, 3, 28, 1, tzinfo=UTC)),
    ("Europe/Paris", datetime(2027, 10, 31, 1, tzinfo=UTC)),
    ("America/Santiago", datetime(2027, 9, 5, 4, tzinfo=UTC)),
)


def scheduled(cron, timezone="UTC"):
    overrides = {"schedule": {"cron": cron, "timezone": timezone}}
    return resolve(Request(recipe="chat", overrides=overrides))


def prefects(cron, timezone, moment):
    [date] = asyncio.run(CronSchedule(cron=cron, timezone=timezone).get_dates(1, moment))
    return date.timestamp()


@given(st.tuples(*(st.sampled_from(forms.split()) for forms in FIELDS)).map(" ".join))
def test_a_form_that_passes_the_check_means_the_same_to_both(cron):
    moment = datetime(2027, 1, 30, 2, 7, 1, tzinfo=UTC)
    try:
        plain = spelled_out(cron)
    except ValueError:
        assume(False)

    assert next_after(cron, "UTC", moment).timestamp() == prefects(plain, "UTC", moment)


@pytest.mark.parametrize("cron", ["30 2 * * *", "15 * * * *", "20,40 0,2,3 * * *"])
@pytest.mark.parametrize(("timezone", "change"), CHANGES_OF_CLOCKS)
def test_both_agree_near_a_change_of_clocks(cron, timezone, change):
    for minutes in range(-130, 130, 10):
        moment = change + timedelta(minutes=minutes, seconds=1)

        assert next_after(cron, timezone, moment).timestamp() == prefects(cron, timezone, moment)


def test_a_deployment_does_not_take_a_range_of_one_hour_for_every_hour(home):
    [deployed] = deployment_for(home, "chat", scheduled("0 2-2 * * *")).schedules

    assert deployed.schedule.cron == "0 2 * * *"


@pytest.mark.parametrize("cron", ["0 2 LW * *", "0 2 * * 1#2,3", "0 2 15 * 5L"])
def test_a_form_that_prefect_cannot_schedule_is_refused_by_its_key(cron):
    with pytest.raises(BadInput, match=r"schedule\.cron: .*Prefect cannot schedule"):
        scheduled(cron)
