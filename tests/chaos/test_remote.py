"""`make chaos`, at each remote call of a night: a stalled connection, a rate window and a proxy's
error page. If the fault passes, the night ends with one commit. If it stays, the night ends with a
message that names it. These need no root and kill no process."""

import re
from pathlib import Path

import pytest

from tests.chaos.remote import WINDOW_SECONDS, Nights
from tests.support import hub, web, webhook
from tests.support.faults import FOR_GOOD, Page, Window

pytestmark = pytest.mark.slow

WEIGHTS = "adapter_model.safetensors"
# The server, the route, and how many of its requests go well first.
CALLS = {
    "dataset commit": ("hub", "info", 0),
    "model config": ("hub", "resolve config.json", 0),
    "URL, to pin": ("web", "file", 0),
    "create": ("hub", "create", 0),
    "write access": ("hub", "access", 0),
    "repository state": ("hub", "info main", 1),
    "repository card": ("hub", "resolve README.md", 0),
    "dataset card": ("hub", "resolve README.md", 2),
    "dataset YAML": ("hub", "resolve .huggingface.yaml", 0),
    "dataset listing": ("hub", "tree", 0),
    "dataset file": ("hub", "resolve train-0.parquet", 0),
    "URL, to read": ("web", "file", 1),
    "tokenizer": ("hub", "resolve tokenizer.json", 0),
    "weights": ("hub", "resolve model.safetensors", 0),
    "Xet read token": ("hub", "read_token", 0),
    "Xet reconstruction": ("hub", "reconstruction", 0),
    "Xet download": ("hub", "get_xorb", 0),
    "LFS download": ("hub", "blob", 0),
    "create, to publish": ("hub", "create", 1),
    "card check": ("hub", "validate", 0),
    "preupload": ("hub", "preupload", 0),
    "Xet write token": ("hub", "write_token", 0),
    "Xet upload": ("hub", "put_xorb", 0),
    "Xet shard": ("hub", "shard", 0),
    "LFS batch": ("hub", "batch", 0),
    "LFS upload": ("hub", "blob", 2),
    "commit": ("hub", "commit", 0),
    "tag lookup": ("hub", "info TAG", 0),
    "tag": ("hub", "tag", 0),
    "webhook": ("webhook", "post", 0),
}
PASSING = {
    "stall": lambda: ["stalled"] * 2,
    "429 window": lambda: [Window(WINDOW_SECONDS)],
    "5xx page": lambda: [Page(502), Page(504)],
}
LASTING = {
    "stall": ("stalled", r"Timeout|stood still|error sending request"),
    "429": (429, "HTTP 429"),
    "5xx page": (Page(503), "HTTP 503"),
}


@pytest.fixture(scope="module")
def nights(tmp_path_factory, model_folder):
    with Nights(tmp_path_factory.mktemp("remote"), model_folder("llama3")) as nights:
        nights.boot()
        yield nights


def disturbed(nights, call, faults):
    """The night's record, and how many of the faults it met."""
    name, route, skipped = CALLS[call]
    server = getattr(nights, name)
    route = route.replace("TAG", nights.undisturbed["published"]["tag"])
    server.faults[route], server.met = [None] * skipped + faults, 0
    try:
        return nights.run(by_lfs=call.startswith("LFS")), server.met
    finally:
        server.faults.clear()


def assert_one_commit(nights, record):
    repo = nights.hub.model(nights.repo)

    assert (record["state"], record["error"]) == ("completed", None)
    assert len(repo.commits) == 3 and list(repo.tags.values()) == [2]  # It had two.
    assert repo.files[WEIGHTS] == Path(nights.undisturbed["model"], WEIGHTS).read_bytes()
    assert record["metrics"] == nights.undisturbed["metrics"]


@pytest.mark.parametrize("fault", PASSING)
@pytest.mark.parametrize("call", CALLS)
def test_a_fault_that_passes_costs_only_time(nights, call, fault):
    record, met = disturbed(nights, call, PASSING[fault]())

    assert met
    assert_one_commit(nights, record)
    assert nights.webhook.outcomes(record["id"]) == ["unchanged"]


@pytest.mark.parametrize("fault", LASTING)
@pytest.mark.parametrize("call", CALLS)
def test_a_fault_that_stays_ends_the_night_and_is_named(nights, call, fault):
    each, cause = LASTING[fault]
    record, _ = disturbed(nights, call, [each] * FOR_GOOD)

    if call == "webhook":
        assert_one_commit(nights, record)
        assert re.search(f"did not take the message .*({cause})", nights.log.read_text()[-500:])
    else:
        assert re.search(f"is not available.*({cause})", record["error"] or "")
        assert nights.webhook.outcomes(record["id"]) == ["failed"]
        assert not nights.hub.model(nights.repo).tags and not record["published"]


def test_no_secret_and_no_traceback_is_in_any_file_or_message(nights):
    for call in ("URL, to read", "LFS upload", "Xet download"):
        disturbed(nights, call, [Page(503)] * FOR_GOOD)
    assert_one_commit(nights, nights.run())
    files = [each for each in nights.user.folder.rglob("*") if each.is_file()]
    texts = {file: file.read_bytes() for file in files if file.name != "quick.yaml"}
    texts |= {"webhook": str(nights.webhook.messages).encode()} | nights.hub.model(
        nights.repo
    ).files

    assert {"prefect.db", "nights.log", "record.json", "report.html"} <= {f.name for f in files}
    assert "Traceback" not in nights.log.read_text()
    for secret in (hub.TOKEN, hub.SIGNATURE, web.SIGNATURE, webhook.SECRET):
        assert not [name for name, text in texts.items() if secret.encode() in text]
