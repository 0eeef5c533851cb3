"""Reading from the Hub, with the real clients, when it fails."""

import logging
import os

import datasets
import pytest
from huggingface_hub import constants

from sft_core.base.errors import BadInput, Failure, Unavailable
from sft_core.commands import doctor
from sft_core.config.settings import DataSettings, ModelSettings
from sft_core.data import pinning
from sft_core.data.pinning import pin_sources
from sft_core.memory.memory_profile import try_profile
from sft_core.model.files import config_files, fetch_files, pin_model
from tests.support.faults import FOR_GOOD, Page, Refusal, Window
from tests.support.hub import SIGNATURE
from tests.support.pipeline import recipe_of

WEIGHTS = os.urandom(200_000)
CARD = b"---\nconfigs: [{config_name: default, data_files: [{split: train, path: b.jsonl}]}]\n---\n"
ROWS = {"README.md": CARD, "a.jsonl": b'{"text": "a"}\n', "b.jsonl": b'{"text": "b"}\n'}


@pytest.fixture
def hub(own_hub):
    own_hub.put("models", "owner/base", {"config.json": b"{}", "model.safetensors": WEIGHTS})
    own_hub.commit = own_hub.put("datasets", "owner/rows", ROWS).sha()
    return own_hub


def weights(name="owner/base"):
    folder = fetch_files("model.name", pin_model(ModelSettings(name=name)), ("*.safetensors",))
    return (folder / "model.safetensors").read_bytes()


def files(hub):
    return pinning.hub_files_by_split("owner/rows", hub.commit, None)


def test_a_call_that_asks_for_no_timeout_gets_one(hub, monkeypatch):
    monkeypatch.setenv("SFT_TIMEOUT_SECONDS", "0.2")
    hub.faults["info"] = ["stalled"]

    with pytest.raises(Unavailable, match=r"owner/rows \(ReadTimeout"):
        pinning.hub_commit("owner/rows", None)


@pytest.mark.parametrize(
    ("route", "fault", "cause"),
    [
        ("resolve", Page(502), "HTTP 502"),
        ("tree", 503, "HTTP 503"),  # The client would pass off the pinned config as the snapshot.
        ("read_token", 429, "HTTP 429"),
        ("reconstruction", Page(503), "HTTP 503: Service Unavailable, by Xet"),
        ("get_xorb", 429, "HTTP 429"),
        ("get_xorb", "dropped", "error sending request"),
        ("get_xorb", "cut", "error decoding response body"),
    ],
)
def test_a_download_that_fails_is_worth_a_retry_which_gets_the_file(hub, route, fault, cause):
    hub.faults[route] = [fault] * FOR_GOOD
    with pytest.raises(Unavailable, match=cause):
        weights()
    hub.faults.clear()

    assert weights() == WEIGHTS and hub.asked["get_xorb"]


@pytest.mark.parametrize("route", ["resolve", "tree", "reconstruction"])
def test_a_download_that_is_refused_is_explained(hub, route):
    hub.faults[route] = [403] * FOR_GOOD

    with pytest.raises(BadInput, match=r"model\.name: .*HTTP 403.*HF_TOKEN"):
        weights()


def test_the_storages_signature_is_in_no_message_and_no_log(hub, monkeypatch, caplog):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    hub.faults["blob"] = [429] * FOR_GOOD
    with caplog.at_level(logging.INFO), pytest.raises(Unavailable) as raised:
        weights()

    assert "/blobs/" in caplog.text and SIGNATURE not in caplog.text + str(raised.value)


def test_a_wait_of_a_day_is_not_sat_out(hub):
    hub.faults["resolve"] = [Window(86_400)]

    with pytest.raises(Unavailable, match="HTTP 429"):
        weights()
    assert not hub.slept


def test_a_cached_model_needs_no_hub_and_another_says_that_it_is_offline(hub, monkeypatch):
    weights()
    hub.faults = {route: [503] * FOR_GOOD for route in ("resolve", "tree", "info")}
    assert weights() == WEIGHTS

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weights() == WEIGHTS
    with pytest.raises(Failure, match="HF_HUB_OFFLINE is set") as raised:
        weights("owner/other")
    assert not isinstance(raised.value, Unavailable)


def test_the_memory_check_asks_the_hub_nothing_that_pinning_has_not(hub):
    pin = pin_model(ModelSettings(name="owner/base"))
    hub.faults = {route: [503] * FOR_GOOD for route in ("resolve", "tree", "info")}

    assert [file.read_bytes() for file in config_files(pin, with_code=False)] == [b"{}"]
    assert not hub.met


def test_a_fault_while_a_models_own_code_is_fetched_does_not_skip_the_memory_check(hub, home):
    hub.put("models", "owner/own", {"config.json": b"{}", "own.py": b"pass"})
    recipe = recipe_of("cot-verify", "owner/own", "rows.jsonl", model={"trust_remote_code": True})
    pin = pin_model(recipe.model)
    hub.faults["resolve"] = [503] * FOR_GOOD

    with pytest.raises(Unavailable, match="HTTP 503"):
        try_profile(home, recipe, pin, lambda work: work.do(home))

    hub.faults.clear()
    files = config_files(pin, with_code=True)
    hub.faults = {route: [503] * FOR_GOOD for route in ("resolve", "tree", "info")}
    assert config_files(pin, with_code=True) == files


def test_a_repository_without_a_config_or_with_a_bad_name_gets_no_advice_on_tokens(hub):
    hub.put("models", "owner/gguf", {"model.gguf": b""})

    with pytest.raises(BadInput, match=r"^model.name: owner/gguf has no config.json.$"):
        weights("owner/gguf")
    with pytest.raises(BadInput, match=r"^model.name: .* Cannot have --.*'o/a--b'.$"):
        weights("o/a--b")


@pytest.mark.parametrize("fault", [503, 429])
@pytest.mark.parametrize("route", ["resolve README.md", "resolve rows.py", "tree"])
def test_a_fault_under_datasets_is_worth_a_retry(hub, route, fault):
    hub.faults[route] = [fault] * FOR_GOOD
    with pytest.raises(Unavailable, match=f"HTTP {fault}"):
        files(hub)
    hub.faults.clear()

    assert files(hub) == {"train": ["b.jsonl"]}


def test_what_datasets_has_cached_does_not_stand_in_for_a_readme_that_fails(hub):
    datasets.load_dataset("owner/rows")
    hub.commit = hub.put("datasets", "owner/rows", {"README.md": CARD + b"New."}).sha()
    hub.faults["resolve README.md"] = [503] * FOR_GOOD

    with pytest.raises(Unavailable, match="HTTP 503"):
        files(hub)


def test_no_counter_hears_a_datasets_name(hub, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    datasets.load_dataset_builder("owner/rows")
    assert hub.asked.pop("counter") == 1
    files(hub)

    assert not hub.asked["counter"]


def test_an_hf_url_is_sorted_as_the_hub_is(hub):
    data = DataSettings(path="hf://datasets/owner/rows/*.jsonl")
    hub.faults["info"] = [Page(503)] * FOR_GOOD
    with pytest.raises(Unavailable, match="HTTP 503"):
        pin_sources(data)
    hub.faults.clear()

    assert [pin.size for pin in pin_sources(data)] == [14, 14]


def fine_grained(*permissions):
    scope = {"entity": {"type": "org", "name": "team"}, "permissions": permissions}
    return {"role": "fineGrained", "fineGrained": {"global": ["post.write"], "scoped": [scope]}}


@pytest.mark.parametrize(
    ("token", "fault", "status", "found"),
    [
        ({"role": "write"}, None, "ok", "owner"),
        ({"role": "read"}, None, "warning", "read-only"),
        (fine_grained("repo.content.read", "discussion.write"), None, "warning", "read-only"),
        (fine_grained("repo.content.read", "repo.write"), None, "ok", "may write to team"),
        (None, Refusal(401, "Invalid credentials"), "failed", "refuses it"),
        (None, Page(503), "warning", "HTTP 503"),
        (None, Page(200), "warning", "is not the Hub"),
    ],
)
def test_the_doctor_passes_only_a_token_that_can_write(hub, token, fault, status, found):
    hub.token, hub.faults["whoami"] = token, [fault]
    finding = doctor._token()

    assert finding[0] == status and found in finding[1]
