import pytest

from sft_core.base.errors import BadInput
from sft_core.remote import policy


def test_the_last_pause_alone_outlasts_the_hubs_rate_window():
    assert policy.retry_delays()[-1] >= 5 * 60


def test_a_longer_timeout_that_was_set_for_the_hubs_client_is_not_cut_short(monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "9000")

    assert policy.timeout() == 9000


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf", "1,,2"])
def test_a_timeout_that_is_no_time_is_refused_by_its_name(monkeypatch, text):
    monkeypatch.setenv("SFT_TIMEOUT_SECONDS", text)

    with pytest.raises(BadInput, match="SFT_TIMEOUT_SECONDS should be seconds"):
        policy.timeout()


@pytest.mark.parametrize(
    ("status", "pauses"), [(403, []), (503, [1, 2]), (None, [1, 2]), (429, [1, 2, 3, 4])]
)
def test_only_a_rate_limit_gets_more_than_the_most_tries(monkeypatch, status, pauses):
    monkeypatch.setenv("SFT_RETRY_SECONDS", "1,2,3,4")
    backoff = policy.Backoff(most_tries=3)

    assert list(iter(lambda: backoff.pause_after(policy.Fault(status)), None)) == pauses


def test_a_host_gets_the_pause_that_it_asks_for_up_to_one_rate_window(monkeypatch):
    monkeypatch.setenv("SFT_RETRY_SECONDS", "5,5,5")
    backoff, busy = policy.Backoff(), policy.Fault(429)

    assert [backoff.pause_after(busy, asked) for asked in (1, 60, 9999, 60)] == [5, 60, 300, None]
