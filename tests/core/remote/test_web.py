"""Data at a URL, when its server fails, and the secrets in such a URL."""

import base64
import json
import threading
from datetime import UTC, datetime

import pytest
import xxhash
from fsspec.implementations.memory import MemoryFileSystem

from sft_core.base import private_urls
from sft_core.base.errors import BadInput, Unavailable
from sft_core.base.redaction import redacted
from sft_core.commands.status import statuses
from sft_core.config.recipe import Request, resolve, side_run_track, with_settings
from sft_core.config.settings import DataSettings
from sft_core.data.pinning import fetch, pin_sources
from sft_core.host.processes import free_port
from sft_core.operations.notify import message
from sft_core.store.home import Home
from sft_core.store.runs import RunRecord, read_run
from tests.support.faults import FOR_GOOD, Page
from tests.support.hub import TOKEN
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import graded
from tests.support.web import SIGNATURE

ROWS = "".join(json.dumps(row) + "\n" for row in graded(40)).encode()


def pinned(url):
    return pin_sources(DataSettings(path=url))


def test_a_large_file_comes_whole_from_a_server_without_ranges(web, tmp_path):
    web.files["a.jsonl"] = content = bytes(range(256)) * 50_000
    [pin] = pinned(web.signed("a.jsonl"))

    assert pin.digest == xxhash.xxh3_128_hexdigest(content)
    assert [path.read_bytes() for _, path, _ in fetch([pin], tmp_path)] == [content]
    assert web.asked["file"] == 2


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        (403, BadInput, "HTTP 403.*may have expired"),
        (404, BadInput, "there is no file"),
        (410, BadInput, "HTTP 410"),
        (429, Unavailable, "HTTP 429"),
        (Page(503), Unavailable, "HTTP 503"),
        ("dropped", Unavailable, "Disconnected"),
        ("cut", Unavailable, "not completed"),
        ("stalled", Unavailable, "Timeout"),
        ("frozen", Unavailable, "Timeout"),
    ],
)
def test_a_fault_is_sorted_by_its_status_and_shows_no_query(web, monkeypatch, fault, kind, cause):
    monkeypatch.setenv("SFT_TIMEOUT_SECONDS", "0.2" if cause == "Timeout" else "")
    web.files["a.jsonl"], web.faults["file"] = ROWS, [fault] * FOR_GOOD

    with pytest.raises(kind, match=cause) as raised:
        pinned(web.signed("a.jsonl"))
    assert "/a.jsonl?…" in str(raised.value) and SIGNATURE not in str(raised.value)


def test_a_server_that_is_down_is_not_a_missing_file():
    with pytest.raises(Unavailable):
        pinned(f"http://127.0.0.1:{free_port()}/a.jsonl")


@pytest.mark.parametrize("fault", [Page(503), "dropped"])
def test_a_page_of_links_that_fails_is_not_an_empty_folder(web, fault):
    web.files["a.jsonl"], web.faults["index"] = ROWS, [fault] * FOR_GOOD

    with pytest.raises(Unavailable):
        pinned(f"{web.origin}/public/*.jsonl")


def test_a_backend_with_no_timeout_of_its_own_is_given_one(monkeypatch):
    monkeypatch.setenv("SFT_TIMEOUT_SECONDS", "0.04")
    monkeypatch.setattr(MemoryFileSystem, "info", lambda *_: threading.Event().wait(30))

    with pytest.raises(Unavailable, match="no answer"):
        pinned("memory://bucket/a.jsonl")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see https://a.org/b.csv?sig=x%2F&e=1, row 3", "see https://a.org/b.csv?…, row 3"),
        ("url='http://a.org/?x' (403)", "url='http://a.org/?…' (403)"),
        ("sftp://me:p@ss@host/a and https://key@host/a", "sftp://…@host/a and https://…@host/a"),
        ("az://box/a.csv?sv=1&sig=x.", "az://box/a.csv?…."),
        (f"Bearer {TOKEN}aa", "Bearer …"),
        ("s3://b/part-?.csv, abfs://box@account/a, hf://datasets/o/n@v1/a. Why?", None),
    ],
)
def test_logins_queries_and_tokens_are_taken_out_of_a_text(text, shown):
    assert redacted(text) == (shown or text)


def test_nothing_that_the_steps_store_holds_a_signature_or_a_password(web, tmp_path, model_folder):
    web.files = {"a.jsonl": ROWS + b"not JSON\n", "b.jsonl": ROWS}
    with_login = f"{web.origin}/public/b*.jsonl".replace("//", f"//me:{SIGNATURE}@")
    data = {"holdout": 0.3, "decontaminate": False}  # The set has the data's own rows.
    settings = {"data": data, "validation": {"sets": {"hard": web.signed("b.jsonl")}}}
    recipe = recipe_of(
        "cot-verify", model_folder(), [web.signed("a.jsonl"), with_login], **settings
    )
    prepared = Prepared(Home(tmp_path), recipe, weights=True)
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    said = recipe.model_dump_json() + prepared.inputs.model_dump_json()

    assert "Basic " + base64.b64encode(f"me:{SIGNATURE}".encode()).decode() in web.logins
    assert b"/a.jsonl?hidden-" in stored and SIGNATURE.encode() not in stored + said.encode()


def test_a_url_that_is_no_source_stays_as_it_is_and_a_trial_keeps_its_line():
    url = "https://example.org/a.jsonl?page=1"
    texts = {"prompt_template": f"{url} {{{{ question }}}}", "where": {"link": url}}
    resolved = resolve(Request(recipe="chat", data=url, overrides={"data": texts}))
    data, model = resolved.recipe.data, resolved.recipe.model.name

    assert (data.prompt_template, data.where) == (texts["prompt_template"], {"link": (url,)})
    assert resolved.track == side_run_track("chat", False, [model, url, None, None, None])
    assert data.path != resolve(Request(recipe="chat", data=url + "0")).recipe.data.path


def test_a_record_shows_no_signature_and_a_later_process_can_still_resume(
    web, tmp_path, monkeypatch
):
    monkeypatch.setenv("SFT_HOME", str(tmp_path))
    web.files["a.jsonl"], url = ROWS, web.signed("a.jsonl")
    request = Request(recipe="chat", data=url).model_dump()
    record = RunRecord(id="a", recipe="chat", started=datetime.now(UTC), request=request)
    record = record.ending("failed", 1, error=f"KeyError: {url}")
    record.store(Home(tmp_path))
    monkeypatch.setattr(private_urls, "_originals", {})
    [pin] = pin_sources(resolve(Request(**read_run(Home(tmp_path), "a").request)).recipe.data)

    assert pin.size == len(ROWS)
    assert SIGNATURE not in (tmp_path / "runs/a/record.json").read_text() + str(
        message(record, None)
    )
    assert (tmp_path / "private-urls").stat().st_mode & 0o777 == 0o700


def test_a_url_that_is_typed_in_the_form_is_concealed_too(web):
    web.files["a.jsonl"] = ROWS
    request = with_settings(Request(recipe="chat"), f"data.path={web.signed('a.jsonl')}")

    assert SIGNATURE not in request.model_dump_json()
    assert pin_sources(resolve(request).recipe.data)[0].size == len(ROWS)


def test_a_record_of_the_first_release_is_shown_without_its_signature(web, tmp_path):
    url, home = web.signed("a.jsonl"), Home(tmp_path)
    settings = {"model": {"name": "base"}, "data": {"path": [url]}}
    steps = [{"name": "download", "status": "ran", "figures": {"files": [{"name": url}]}}]
    fields = {"id": "a", "recipe": "chat", "state": "failed", "started": "2026-01-01T00:00:00Z"}
    fields |= {"request": {"data": url}, "settings": settings, "error": url, "steps": steps}
    (home.runs / "a").mkdir(parents=True)
    (home.runs / "a/record.json").write_text(json.dumps(fields))

    assert SIGNATURE not in str([read_run(home, "a"), statuses(home)])
