"""Keeps the record of schedules true to Prefect, where anyone can switch one off or edit it."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

import httpx

from deployments import prefect_server
from sft_core.config.settings.operations import spelled_out
from sft_core.host.watchdog import call_within
from sft_core.operations.schedules import InPrefect, ScheduledRecipe, note_change, read_schedules
from sft_core.store import Home

Post = Callable[[str, dict[str, Any]], Any]
"""From a route of Prefect's API and a body to the answer's JSON."""

_ANSWER_SECONDS = 20


def refresh_schedules(home: Home) -> None:
    """Ask the servers that can be reached. Without one, what was last heard stays on record."""
    if server := prefect_server.served(home):
        note_changes(home, server.post)
    if any(each.pool for each in read_schedules(home)):
        with suppress(TimeoutError):  # The client would wait minutes for a server that is down.
            call_within(_ANSWER_SECONDS, _ask_own_server, home)


def _ask_own_server(home: Home) -> None:
    from prefect import get_client  # It takes seconds, which only a work pool's user waits for.
    from prefect.settings import get_current_settings

    if get_current_settings().api.url:
        with get_client(sync_client=True) as client:
            note_changes(home, lambda route, body: client.request("POST", route, json=body).json())  # type: ignore[arg-type]


def note_changes(home: Home, post: Post) -> None:
    """A deployment that the server lacks changes nothing, so its next night becomes overdue."""
    with suppress(httpx.HTTPError, OSError):
        found = post("/deployments/filter", {"flows": {"name": {"any_": ["sft"]}}})
        deployments = {(each["name"], each["work_pool_name"]): each for each in found}
        for expected in read_schedules(home):
            if deployment := deployments.get((expected.recipe, expected.pool)):
                change = _change(expected, deployment, post)
                if change != expected.in_prefect:
                    note_change(home, expected.recipe, change)


def _change(expected: ScheduledRecipe, deployment: dict[str, Any], post: Post) -> InPrefect | None:
    active = [each["schedule"] for each in deployment["schedules"] if each["active"]]
    if deployment["schedules"] and (deployment["paused"] or not active):
        return InPrefect(paused=True)
    own = [(spelled_out(it.cron), it.timezone)] if (it := expected.schedule) else []
    if [(each.get("cron"), each.get("timezone")) for each in active] == own:
        return None
    upcoming = {
        "deployment_id": {"any_": [deployment["id"]]},
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "tags": {"all_": ["auto-scheduled"]},
    }
    query = {"flow_runs": upcoming, "sort": "EXPECTED_START_TIME_ASC", "limit": 1}
    runs = post("/flow_runs/filter", query)
    due = datetime.fromisoformat(runs[0]["expected_start_time"]) if runs else None
    return InPrefect(next_run=due)
