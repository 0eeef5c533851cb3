"""Generating through a server: what it samples with, and what a fault costs."""

import json
import resource
import shlex
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sft_core.base.errors import BadInput, Failure, Unavailable
from sft_core.data.reasoning import Markup
from sft_core.inference import endpoint
from sft_core.inference.endpoint import generate_by_server, server_command, started
from sft_core.inference.interface import Prompt, Sampling
from sft_core.inference.jobs import GenerationJob
from sft_core.inference.requests import ServerSettings
from sft_core.inference.sampler import Sampler
from sft_core.model.spec import ModelSpec
from sft_core.store.samples import opened_bank
from sft_core.text.profile import load_tokenizer
from tests.support import vllm_like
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
        server.settings = ServerSettings(section="here", serve=None, endpoint=f"{server.origin}/v1")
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
    completions = asked(job, ServerSettings(section="here", serve=serve, endpoint=None))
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


@pytest.mark.parametrize(("first", "at_once"), [([], 128 + 150), ([429] * 16, 128)])
def test_an_endpoint_gets_one_more_request_at_once_for_each_answer_until_a_429(
    job, server, monkeypatch, first, at_once
):
    """It answers 150 requests, and holds the others."""
    monkeypatch.setenv("SFT_RETRY_SECONDS", ",".join(["0.01"] * 16))
    server.faults["complete"] = [*first, *[None] * 150, *[held := threading.Event()] * 300]
    with ThreadPoolExecutor() as pool:
        run = pool.submit(asked, job, server.settings, prompts=450)
        try:
            wait_for(lambda: server.asked["complete"] >= len(first) + 150 + at_once)
            time.sleep(0.2)  # For any request too many to arrive.
            assert server.asked["complete"] == len(first) + 150 + at_once
        finally:
            held.set()
        run.result()


def test_a_server_that_cannot_keep_special_tokens_is_refused_only_if_they_end_the_reasoning(
    job, server
):
    refusal = Refusal(422, "Unexpected fields in the request: {'skip_special_tokens'}")
    by_special_tokens = Markup(opening="[A]", closing="[/A]", special_tokens=("[A]", "[/A]"))
    server.n, server.faults["complete"] = "heeded", [refusal] * 3
    with pytest.raises(Failure, match="Only special tokens show"):
        asked(job, server.settings.but(markup=by_special_tokens), prompts=1)

    assert len(asked(job, server.settings, prompts=1, samples=4)) == 4
    assert server.asked["complete"] == 1 + 3  # Whole, without `n`, and without the other fields.


@pytest.fixture
def vllm(tmp_path):
    return vllm_like.installed_in(tmp_path / "own environment")


def serving(command):
    return ServerSettings(section="here", serve=command, endpoint=None)


def served_by(vllm, flags="--port {port}"):
    return serving(f"'{vllm}' serve {{model}} {flags}")


@pytest.mark.parametrize(
    "flags",
    [
        "--port {port} --data-parallel-size {gpus}",  # As the first manual had it.
        "--host 0.0.0.0 --port={port}",
    ],
)
def test_vllm_listens_on_loopback_with_a_key_whatever_its_command_says(job, vllm, flags):
    [sample] = asked(job, served_by(vllm, flags), prompts=1)
    found = json.loads(sample.text)

    assert found["address"] == "127.0.0.1" and len(found["VLLM_API_KEY"]) >= 32
    assert not psutil.pid_exists(found["pid"])


@pytest.mark.parametrize(
    ("command", "added"),
    [
        ("env A=1 {python} -m vllm.entrypoints.openai.api_server --port {{port}}", True),
        ("env conda run -n own vllm serve {{model}} --port {{port}}", True),
        ("env other-server --port {{port}}", False),
        ("env docker run -p 127.0.0.1:{{port}}:8000 image --host 0.0.0.0", False),
    ],
)
def test_a_host_is_given_only_to_a_command_that_takes_one_of_this_hosts(command, added):
    command = command.format(python=sys.executable)

    assert server_command("here", command) == command.split() + ["--host", "127.0.0.1"] * added


def test_a_script_whose_server_is_open_is_stopped_and_one_without_a_port_never_starts(job, vllm):
    script = f"sh -c 'echo $$ > pid; exec \"{vllm}\" serve $0 --port $1' {{model}} {{port}}"
    with pytest.raises(BadInput, match=r"listened on 0\.0\.0\.0.*--host 127\.0\.0\.1"):
        asked(job, serving(script))
    assert not stored(job) and not psutil.pid_exists(int((job.work / "pid").read_text()))

    with pytest.raises(BadInput, match=r"Add --port \{port\}"):
        asked(job, served_by(vllm, flags=""))


def test_a_kill_leaves_no_server_even_if_that_has_left_its_process_group(job, vllm, monkeypatch):
    monkeypatch.setenv("VLLM_LIKE_BATCH", "2")  # So it never answers.
    inner = 'echo $$ > pid; exec "$VLLM" serve "$0" --port $1 --host 127.0.0.1'
    server = serving(shlex.join(["setsid", "-fw", "sh", "-c", inner, "{model}", "{port}"]))
    monkeypatch.setenv("VLLM", str(vllm))
    run = get_context("fork").Process(target=asked, args=(job, server, 1))
    run.start()
    try:
        file = job.work / "pid"
        started = psutil.Process(int(wait_for(lambda: file.exists() and file.read_text())))
        wait_for(started.net_connections)
    finally:
        run.kill()
        run.join()

    assert wait_for(lambda: not started.is_running(), 20)


def test_a_server_of_another_environment_gets_its_own_tools_and_none_of_our_libraries(
    job, vllm, tmp_path, monkeypatch
):
    (ours := tmp_path / "ours").mkdir()
    (ours / "pyvenv.cfg").touch()
    (link := tmp_path / "vllm").symlink_to(vllm)  # As pipx makes one.
    monkeypatch.setattr(sys, "prefix", str(ours))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{ours}/lib/nvidia/cudnn/lib:/usr/local/cuda/lib64")
    monkeypatch.setenv("PYTHONPATH", f"/my/plugins:{ours}/lib/site-packages")
    monkeypatch.setenv("PYTHONSAFEPATH", "1")  # As under `sft serve`.
    [sample] = asked(job, serving(f"env A=1 {link} serve {{model}} --port {{port}}"), prompts=1)
    found = json.loads(sample.text)

    assert found["PATH"].startswith(f"{vllm.parent}:") and not found["PYTHONSAFEPATH"]
    assert (found["LD_LIBRARY_PATH"], found["PYTHONPATH"]) == (
        "/usr/local/cuda/lib64",
        "/my/plugins",
    )


@pytest.mark.parametrize("samples", [1, 16])
def test_vllm_gets_1024_sequences_for_each_device_at_once(job, vllm, monkeypatch, samples):
    """Though the usual limit on open files is 1,024."""
    monkeypatch.setenv("VLLM_LIKE_BATCH", str(2 * 1024))
    monkeypatch.setenv("VLLM_LIKE_IDS", "[5, 0]")
    monkeypatch.setenv("SFT_TIMEOUT_SECONDS", "5")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        asked(job, served_by(vllm), 2 * 1024 // samples, samples)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    with opened_bank(job.bank_file) as bank:
        assert len(bank) == 2 * 1024


@pytest.mark.parametrize("returns_ids", [True, False])
def test_vllms_text_has_the_special_tokens_that_our_sampler_keeps(
    job, vllm, monkeypatch, returns_ids
):
    tokenizer = load_tokenizer(job.model.tokenizer)
    prompt, ids = (tokenizer.encode(e).ids for e in ("Why?", "So<|im_start|> it is<|im_end|>"))
    model, script, own = AutoModelForCausalLM.from_pretrained(job.model.weights), iter(ids), []
    model.lm_head.register_forward_hook(
        lambda _layer, _inputs, logits: logits.index_fill(-1, torch.tensor(next(script)), 1e4)
    )
    job = job.but(sampling=Sampling(max_tokens=32))
    Sampler(model, job.model, job.sampling, own.extend).sample([Prompt(key=0, ids=prompt)])
    monkeypatch.setenv("VLLM_LIKE_IDS", json.dumps(ids))
    monkeypatch.setenv("VLLM_LIKE_OLD", "" if returns_ids else "1")
    generate_by_server(job, served_by(vllm), [Prompt(key=0, ids=prompt, numbers=(0, 1))])
    served = stored(job)[0]

    assert served.text == own[0].text == "So<|im_start|> it is"
    assert served.tokens == own[0].tokens - (not returns_ids)  # Only the ids show the end token.


@pytest.mark.slow
def test_transformers_serve_writes_what_generate_does_as_serve_and_as_an_endpoint(job):
    """The real server, which refuses vLLM's fields and ignores `n`."""
    tokenizer = AutoTokenizer.from_pretrained(job.model.tokenizer)
    model = AutoModelForCausalLM.from_pretrained(job.model.weights)
    prompts = [tokenizer.encode(text) for text in ("What is 2 + 2?", "Why is that right?")]
    expected = [
        tokenizer.decode(model.generate(torch.tensor([ids]), max_new_tokens=8)[0, len(ids) :])
        for ids in prompts
    ]
    wanted = [Prompt(key=key, ids=ids, numbers=(0, 1)) for key, ids in enumerate(prompts)]
    job = job.but(sampling=Sampling(max_tokens=8))
    as_endpoint = job.but(bank=job.work / "endpoint.db")

    @contextmanager
    def also_as_an_endpoint(*arguments):
        with started(*arguments) as (url, key):
            yield url, key
            named = ServerSettings(
                section="here", serve=None, endpoint=url, model_name=arguments[2]
            )
            generate_by_server(as_endpoint, named, wanted)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(endpoint, "started", also_as_an_endpoint)
        command = "transformers serve {model} --port {port} --device cpu --dtype float32"
        generate_by_server(job, serving(command), wanted)

    for samples in (stored(job), stored(as_endpoint)):
        assert [each.text for each in samples] == [text for text in expected for _ in range(2)]
        assert {(each.tokens, each.cut_off) for each in samples} == {(8, True)}
