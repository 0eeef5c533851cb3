"""Generating through a server: what it samples with, and what a fault costs."""

import json
import shutil
import sys
import threading

import pytest

from sft_core.base.errors import Failure, Unavailable
from sft_core.inference.completions import Server
from sft_core.inference.endpoint import generate_by_server
from sft_core.inference.generation import GenerationJob, Prompt, Sampling
from sft_core.model.spec import ModelSpec
from sft_core.store.samples import opened_bank
from tests.support.commands import wait_for
from tests.support.completions import Completions
from tests.support.faults import FOR_GOOD, Page, Refusal
from tests.support.pipeline import ROOT, Prepared, recipe_of
from tests.support.rows import graded, write_jsonl

KEY = "OnlyTheServerKnowsThisKey"


@pytest.fixture(scope="module")
def prepared(home, model_folder, tmp_path_factory):
    folder = shutil.copytree(model_folder(), tmp_path_factory.mktemp("served") / "model")
    defaults = {"do_sample": True, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.1}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    data = write_jsonl(folder.parent / "rows.jsonl", graded(40))
    settings = {"data": {"holdout": 0.3}, "train": {"processes": 2}}
    return Prepared(home, recipe_of("cot-verify", folder, data, **settings), weights=True)


@pytest.fixture
def job(prepared, tmp_path, monkeypatch):
    monkeypatch.setenv("SFT_RETRY_SECONDS", "0.01,0.01")
    return GenerationJob(
        model=ModelSpec.of(prepared.home, prepared.recipe, prepared.base),
        sampling=Sampling(max_tokens=8, temperature=0.6, top_p=0.95),
        work=tmp_path,
    )


@pytest.fixture
def server():
    with Completions() as server:
        server.settings = Server(section="here", serve=None, endpoint=f"{server.origin}/v1")
        yield server


def asked(job, server, prompts=8, samples=1):
    numbers = tuple(range(samples))
    generate_by_server(
        job, server, (Prompt(key=n, ids=[5, 6], numbers=numbers) for n in range(prompts))
    )
    return stored(job)


def stored(job):
    with opened_bank(job.bank_file) as bank:
        return [each for key in range(100) for each in bank.first(key, 100)]


def test_a_server_samples_by_the_recipe_alone_on_all_the_devices_that_are_locked(job, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    serve = f"{sys.executable} -m tests.support.completions {{port}} {{gpus}}"
    completions = asked(job, Server(section="here", serve=serve, endpoint=None))
    off = {"top_k": 0, "min_p": 0, "repetition_penalty": 1}

    assert json.loads(completions[0].text) == off | {"temperature": 0.6, "top_p": 0.95, "gpus": "2"}


def test_a_429_repeats_one_request_and_no_other(job, server):
    server.faults["complete"] = [429]

    assert len(asked(job, server.settings)) == 8
    assert server.asked["complete"] == 9


def test_the_requests_under_way_when_one_fails_are_kept_for_the_retry(job, server):
    server.faults["complete"] = [held := threading.Event()] * 7 + [Page(500)]

    def answer_after_the_fault():
        wait_for(lambda: not server.faults["complete"])
        held.set()

    threading.Timer(0.2, answer_after_the_fault).start()
    with pytest.raises(Unavailable, match=r"\(HTTP 500\)"):
        asked(job, server.settings)

    assert len(stored(job)) == 7
    assert len(asked(job, server.settings)) == 8 and server.asked["complete"] == 9


def test_one_request_that_fails_among_others_that_do_not_is_just_repeated(job, server, monkeypatch):
    monkeypatch.setenv("SFT_RETRY_SECONDS", "0.5")
    server.faults["complete"] = [503, "dropped"]

    assert len(asked(job, server.settings)) == 8 and server.asked["complete"] == 10


@pytest.mark.parametrize(("n", "requests"), [("heeded", 1), ("ignored", 4), ("refused", 5)])
def test_all_of_a_prompts_samples_come_whatever_the_server_makes_of_n(job, server, n, requests):
    server.n = n

    assert [each.number for each in asked(job, server.settings, 1, samples=4)] == [0, 1, 2, 3]
    assert (server.asked["complete"], len(server.seeds)) == (requests, min(requests, 4))


def test_a_completion_that_the_server_gave_up_on_is_no_sample(job, server):
    server.finish_reason = "abort"

    with pytest.raises(Unavailable, match="gave up"):
        asked(job, server.settings)
    assert not stored(job)


def test_a_prompt_that_fills_the_context_is_cut_off_without_a_request(job, server):
    generate_by_server(job, server.settings, [Prompt(key=0, ids=[5] * 9999)])

    assert [each.cut_off for each in stored(job)] == [True] and not server.asked


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (429, Unavailable, "HTTP 429"),
        ("stalled", Unavailable, "Timeout"),
        (Page(200), Failure, "not a completion"),
        (Refusal(401, f"Bad key {KEY}"), Failure, "Bad key ….*SFT_ENDPOINT_KEY"),
    ],
)
def test_a_fault_is_sorted_by_its_status(job, server, monkeypatch, fault, kind, words):
    monkeypatch.setenv("SFT_ENDPOINT_KEY", KEY)
    monkeypatch.setenv("SFT_TIMEOUT_SECONDS", "0.02" if fault == "stalled" else "")
    server.faults["complete"] = [fault] * FOR_GOOD

    with pytest.raises(Failure, match=words) as raised:
        asked(job, server.settings, prompts=1)
    assert type(raised.value) is kind


def test_a_server_that_answers_as_another_model_is_refused_but_may_name_the_revision(job, server):
    server.suffix = "-Instruct"
    with pytest.raises(Failure, match="the server answered as"):
        asked(job, server.settings)

    server.suffix = "@main"
    assert len(asked(job, server.settings)) == 8
