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
