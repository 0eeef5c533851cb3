"""Posts each run's outcome to a webhook, in the format that Slack's incoming webhooks take.

The URL is a secret. So it is sent by `urllib`, which logs nothing, and no error's text is shown.
"""

import html
import json
import logging
import os
import time
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import HTTPRedirectHandler, Request, build_opener

from sft_core.base.errors import BadInput
from sft_core.config.settings.operations import WEBHOOK_VARIABLE
from sft_core.operations.run_status import side_run_note
from sft_core.remote import policy
from sft_core.remote.policy import Fault
from sft_core.store import Home
from sft_core.store.runs import RunRecord, all_runs

log = logging.getLogger(__name__)

# Fewer tries than a step gets, because the run cannot end until the message is sent.
_TRIES = 3
_TIMEOUT_SECONDS = 10
_LONGEST_DETAIL = 1500


def send_message(home: Home, record: RunRecord) -> None:
    """Post the run's outcome, if a webhook is set. A failure is only logged, not raised."""
    variable = _webhook_variable(home, record)
    if not (url := os.environ.get(variable or "", "").strip()):
        if variable not in (None, WEBHOOK_VARIABLE):
            log.warning("No message is sent: notify.webhook_env names %s, which is unset", variable)
        return
    try:
        fault = _post(url, json.dumps(message(record, side_run_note(home, record))).encode())
    except BadInput as error:
        fault = str(error)
    if fault:
        log.warning("The webhook in %s did not take the message (%s)", variable, fault)


def message(record: RunRecord, side_run: str | None) -> dict[str, object]:
    """The webhook's JSON. `side_run` is the sentence of `side_run_note`."""
    step = f" at {record.failed_step}" if record.failed_step else ""
    headline = record.outcome.replace("-", " ") + step
    lines = [f"*{_escaped(record.line or record.recipe)}*: {headline}"]
    if record.error:
        detail = _escaped(record.error[:_LONGEST_DETAIL]).replace("`", "ˋ")
        lines.append(f"```{detail}```")
    elif record.gate:
        lines.append(_escaped(record.gate.reason))
    if side_run:
        lines.append(_escaped(side_run))
    if record.data and record.data.changes:
        changes = " ".join(record.data.changes)[:_LONGEST_DETAIL]
        lines.append(f"Since the champion's data: {_escaped(changes)}")
    if record.outcome == "skipped" and record.skipped_for:
        lines.append(f"Run {record.skipped_for[:8]} is still going.")
    if record.interrupted == "crashed":
        by_hand = f"To resume it: `sft resume {record.id[:8]}`"
        lines.append("`sft serve` will resume it." if record.resumable_by else by_hand)
    if record.published and record.outcome == "promoted":
        lines.append(f"Published to {_escaped(record.published.where)}.")
    link = f"<{record.url}|Open the run> or " if record.url else ""
    lines.append(f"{link}`sft show {record.id[:8]}`")
    fields = record.model_dump(
        mode="json", include={"id", "recipe", "state", "url", "metrics", "data"}
    )
    return {
        "text": "\n".join(lines),
        "run": fields | {"outcome": record.outcome, "trial": bool(side_run)},
    }


def _escaped(text: str) -> str:
    """Escape Slack's markup, so that a row containing <!channel> notifies nobody."""
    return html.escape(text, quote=False)


def _webhook_variable(home: Home, record: RunRecord) -> str | None:
    """The variable that holds the URL. If the recipe failed to load, use an earlier run's."""
    for run in (record,) if record.settings else all_runs(home):
        if run.settings and run.recipe == record.recipe:
            return run.settings.get("notify", {}).get("webhook_env", WEBHOOK_VARIABLE)
    return WEBHOOK_VARIABLE


class _NoRedirects(HTTPRedirectHandler):
    """Slack answers a mistyped URL with a redirect to a page that loads."""

    def redirect_request(self, *_: Any) -> None:
        return None


def _post(url: str, body: bytes) -> Fault | str | None:
    """Post with retries, and return what went wrong, if anything. A 429 gets every retry."""
    if not url.startswith(("https://", "http://")):
        return "it is not an http or https URL"
    backoff = policy.Backoff(_TRIES)
    while (fault := _send(url, body)) and (pause := backoff.pause_after(fault)):
        time.sleep(pause)
    return fault


def _send(url: str, body: bytes) -> Fault | None:
    try:
        request = Request(url, body, {"Content-Type": "application/json"})
        timeout = min(_TIMEOUT_SECONDS, policy.timeout())
        with build_opener(_NoRedirects).open(request, timeout=timeout):
            return None
    except HTTPError as error:
        return Fault(error.code, "a redirect, so check the URL" if error.code < 400 else "")
    except (OSError, HTTPException, ValueError) as error:
        return Fault(None, type(getattr(error, "reason", error)).__name__)
