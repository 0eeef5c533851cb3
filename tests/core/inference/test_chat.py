"""The chat API, with the fields and the errors that OpenAI and vLLM document."""

import threading
import time

import httpx
import pytest

from sft_core.base.errors import Failure, Unavailable
from sft_core.inference import requests
from sft_core.inference.chat import ChatClient
from sft_core.inference.interface import Prompt, Sampling
from sft_core.inference.jobs import Goal
from sft_core.inference.requests import ServerSettings
from sft_core.remote.policy import retry_after
from sft_core.store.samples import opened_bank
from tests.support.chat_api import ChatApi
from tests.support.faults import Window

CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("SFT_RETRY_SECONDS", "0.01,0.01")
    with ChatApi(lambda _: "Five.") as server:
        yield server


def asked(server, prompts=1, numbers=(0,), path="/v1", **sampling):
    settings = ServerSettings(
        section="here", serve=None, endpoint=server.origin + path, model_name="any:name"
    )
    client = ChatClient.at(settings, Sampling(max_tokens=99, temperature=0.7, **sampling))
    turns = [{"role": "user", "content": "2 + 3?"}]
    with opened_bank(None) as bank:
        wanted = (Prompt(key=key, messages=turns, numbers=numbers) for key in range(prompts))
        client.complete_all(wanted, bank, Goal(what="Asking", samples=0))
        return [sample for key in range(prompts) for sample in bank.first(key, 9)]


@pytest.mark.parametrize(
    ("reply", "text", "cut_off"),
    [
        ({"content": "5", "reasoning": "Add."}, "<think>\nAdd.\n</think>\n\n5", False),
        ({"content": "5", "reasoning_content": "Add."}, "<think>\nAdd.\n</think>\n\n5", False),
        ({"content": "5", "reasoning": None, "tool_calls": []}, "5", False),
        ({"reasoning": "Hm", "finish_reason": "length"}, "<think>\nHm\n</think>\n\n", True),
        ({"content": "5 STOP 6", "finish_reason": "length"}, "5 ", False),
        ({"content": None, "refusal": "I cannot help with that."}, "", False),
        ({"content": "Half an", "finish_reason": "content_filter"}, "", False),
        ({"content": "Wait.", "tool_calls": [CALL], "finish_reason": "tool_calls"}, "", False),
    ],
)
def test_an_answer_is_stored_with_its_reasoning_and_a_refusal_as_nothing(
    server, reply, text, cut_off
):
    server.reply = lambda _: reply
    [sample] = asked(server, stop=("STOP",))

    assert (sample.text, sample.tokens, sample.cut_off) == (text, 7, cut_off)


@pytest.mark.parametrize("path", ["", "/v1/", "/v1/chat/completions", "/v1beta/openai"])
def test_each_sample_is_one_request_with_its_own_seed_and_only_standard_fields(server, path):
    asked(server, numbers=(0, 1, 2), path=path)

    assert len({each["seed"] for each in server.requests}) == 3
    assert server.requests[0].keys() == {
        *("model", "messages", "max_tokens", "temperature", "top_p", "seed")
    }


def test_a_reasoning_model_gets_the_fields_that_it_takes(server, caplog):
    def strict(request):
        if "max_tokens" in request:
            message = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
            return 400, {"message": message, "code": "unsupported_parameter"}
        for name in request.keys() & {"temperature", "top_p", "stop"}:
            return 400, {"message": f"Unsupported value: '{name}'.", "param": name}
        return "Five. STOP"

    server.reply = strict

    assert {each.text for each in asked(server, 40, stop=("STOP",))} == {"Five. "}
    assert {each["max_completion_tokens"] for each in server.requests} == {99}
    assert caplog.text.count("takes no temperature") == 1 and server.asked["chat"] < 80


def test_a_small_context_is_used_whole_and_a_prompt_beyond_it_fails_no_other(server):
    error = 400, {"message": "This model's maximum context length is 64 tokens."}
    server.reply = lambda request: error if "max_tokens" in request else "Five."
    assert [each.text for each in asked(server)] == ["Five."]

    server.reply = lambda _: error
    assert [(each.text, each.cut_off) for each in asked(server)] == [("", True)]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ((400, {"message": "temperature must be at most 0.5"}), "at most 0.5"),
        ((404, {"message": "The model does not exist"}), "does not exist"),
        ((401, {"message": "Incorrect API key"}), "Put its key in SFT_ENDPOINT_KEY"),
        ((429, {"code": "insufficient_quota"}), "insufficient_quota"),
    ],
)
def test_what_no_retry_would_mend_fails_at_once(server, error, message):
    server.reply = lambda _: error
    with pytest.raises(Failure, match=message) as failure:
        asked(server)

    assert not isinstance(failure.value, Unavailable) and server.asked["chat"] == 1


def test_a_server_that_takes_two_at_a_time_answers_all(server):
    room = threading.Semaphore(2)

    def crowded(_):
        if not room.acquire(blocking=False):
            return 429, {"code": "rate_limit_exceeded"}, {"retry-after-ms": "100"}
        time.sleep(0.01)
        room.release()
        return "Five."

    server.reply = crowded

    assert len(asked(server, 60)) == len(server.requests) == 60


def test_a_wait_that_the_server_asks_for_is_not_taken_for_silence(server, monkeypatch):
    monkeypatch.setattr(requests, "_TIMEOUTS_FOR_AN_ANSWER", 1)
    monkeypatch.setenv("SFT_TIMEOUT_SECONDS", "1.5")
    server.faults["chat"] = [Window(2)]

    assert len(asked(server)) == 1


def test_a_redirect_is_not_followed_with_the_key(server, monkeypatch):
    monkeypatch.setenv("SFT_ENDPOINT_KEY", "OnlyForTheFirst")
    with ChatApi() as other, pytest.raises(Failure, match="307"):
        server.reply = lambda _: (307, {}, {"Location": f"{other.url}/chat/completions"})
        asked(server)

    assert not other.asked


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "3"}, 3),
        ({"Retry-After": "1", "retry-after-ms": "250"}, 0.25),
        ({"Retry-After": "Wed, 21 Oct 2026 07:28:00 GMT"}, 0),
        ({"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "1m2.5s"}, 62.5),
        ({"x-ratelimit-reset-requests": "6m0s", "x-ratelimit-reset-tokens": "20ms"}, 0.02),
    ],
)
def test_the_wait_is_what_the_server_asks_for(headers, seconds):
    assert retry_after(httpx.Headers(headers)) == seconds
