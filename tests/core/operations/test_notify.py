from datetime import UTC, datetime

import pytest

from sft_core.operations import notify
from sft_core.processes import free_port
from sft_core.store.runs import RunRecord
from tests.support.webhook import SECRET

RECORD = RunRecord(
    id="0123456789", recipe="mine", started=datetime.now(UTC), step="train", url="http://ui/run"
).ending("failed", 1, error="row 3: <!channel> & ```")


@pytest.fixture(autouse=True)
def fresh(webhook, monkeypatch):
    webhook.messages.clear()
    monkeypatch.setattr(notify, "_PAUSES", (0, 0, 0))
    monkeypatch.setenv("SFT_WEBHOOK_URL", webhook.url)


def test_the_message_says_what_and_where_and_a_row_in_it_wakes_nobody(home, webhook):
    webhook.faults[:] = [503, 429]
    notify.tell(home, RECORD)

    assert [each["text"] for each in webhook.messages] == [
        "*mine*: failed at train\n```row 3: &lt;!channel&gt; &amp; ˋˋˋ```\n"
        "<http://ui/run|Open the run> or `sft show 01234567`"
    ]


@pytest.mark.parametrize(("variable", "count"), [("OURS", 1), ("UNSET", 0), (None, 0)])
def test_a_recipe_names_its_own_variable_or_none(home, webhook, monkeypatch, variable, count):
    monkeypatch.setenv("OURS", webhook.url)
    notify.tell(home, RECORD.but(settings={"notify": {"webhook_env": variable}}))

    assert len(webhook.messages) == count


@pytest.mark.parametrize(
    "start", ["http://127.0.0.1:{port}", "http://127.0.0.1:port", "127.0.0.1", "http://[", "{ours}"]
)
def test_a_dead_webhook_gives_a_warning_without_its_url(home, webhook, monkeypatch, start):
    webhook.faults[:], warnings = [404] * (start == "{ours}"), []
    monkeypatch.setattr(notify.log, "warning", lambda text, *parts: warnings.append(text % parts))
    url = start.format(port=free_port(), ours=webhook.url) + f"/{SECRET}"
    monkeypatch.setenv("SFT_WEBHOOK_URL", url)
    notify.tell(home, RECORD)

    [warning] = warnings
    assert "SFT_WEBHOOK_URL" in warning and SECRET not in warning
