from datetime import UTC, datetime

import pytest

from sft_core.host.processes import free_port
from sft_core.operations import notify
from sft_core.store.runs import RunRecord
from tests.support.faults import Page
from tests.support.webhook import SECRET

RECORD = RunRecord(
    id="0123456789", recipe="mine", started=datetime.now(UTC), step="train", url="http://ui/run"
).ending("failed", 1, error="row 3: <!channel> & ```")


@pytest.fixture(autouse=True)
def fresh(webhook, monkeypatch):
    webhook.messages.clear()
    webhook.faults.clear()
    monkeypatch.setenv("SFT_RETRY_SECONDS", "0.01,0.01,0.01,0.01,0.01")
    monkeypatch.setenv("SFT_WEBHOOK_URL", webhook.url)


def test_the_message_says_what_and_where_and_a_row_in_it_wakes_nobody(home, webhook):
    webhook.faults["post"] = [503, 429]
    notify.send_message(home, RECORD)

    assert [each["text"] for each in webhook.messages] == [
        "*mine*: failed at train\n```row 3: &lt;!channel&gt; &amp; ˋˋˋ```\n"
        "<http://ui/run|Open the run> or `sft show 01234567`"
    ]


def test_the_message_says_that_a_trial_leaves_the_champion(home, webhook):
    for track in ("mine", "mine-trial-01234567"):
        notify.send_message(home, RECORD.but(line=track))
    own, trial = webhook.messages

    assert (own["run"]["trial"], trial["run"]["trial"]) == (False, True)
    assert "the champion of mine is untouched" in trial["text"]


@pytest.mark.parametrize(("variable", "count"), [("OURS", 1), ("UNSET", 0), (None, 0)])
def test_a_recipe_names_its_own_variable_or_none(home, webhook, monkeypatch, variable, count):
    monkeypatch.setenv("OURS", webhook.url)
    notify.send_message(home, RECORD.but(settings={"notify": {"webhook_env": variable}}))

    assert len(webhook.messages) == count


@pytest.fixture
def warnings(monkeypatch):
    heard = []
    monkeypatch.setattr(notify.log, "warning", lambda text, *parts: heard.append(text % parts))
    return heard


@pytest.mark.parametrize(
    "start", ["http://127.0.0.1:{port}", "http://127.0.0.1:port", "127.0.0.1", "http://[", "{ours}"]
)
def test_a_dead_webhook_gives_a_warning_without_its_url(
    home, webhook, monkeypatch, warnings, start
):
    url = start.format(port=free_port(), ours=webhook.origin) + f"/{SECRET}"
    monkeypatch.setenv("SFT_WEBHOOK_URL", url)
    notify.send_message(home, RECORD)

    [warning] = warnings
    assert "SFT_WEBHOOK_URL" in warning and SECRET not in warning


def test_a_mistyped_url_gives_a_warning_and_its_redirect_is_not_followed(
    home, webhook, monkeypatch, warnings
):
    monkeypatch.setenv("SFT_WEBHOOK_URL", webhook.url[:-1])
    notify.send_message(home, RECORD)

    [warning] = warnings
    assert "HTTP 302: a redirect, so check the URL" in warning
    assert (webhook.asked["mistyped"], webhook.asked["home"]) == (1, 0)


@pytest.mark.parametrize(
    ("fault", "left", "cause"),
    [(429, 0, None), (Page(503), 2, "HTTP 503"), ("stalled", 2, "Timeout"), (404, 4, "HTTP 404")],
)
def test_a_rate_limit_is_waited_out_and_other_faults_get_three_tries_at_most(
    home, webhook, monkeypatch, warnings, fault, left, cause
):
    monkeypatch.setenv("SFT_TIMEOUT_SECONDS", "0.2" if fault == "stalled" else "")
    webhook.faults["post"] = [fault] * 5
    notify.send_message(home, RECORD)

    assert len(webhook.faults["post"]) == left
    assert cause in warnings[0] if cause else (warnings, len(webhook.messages)) == ([], 1)
