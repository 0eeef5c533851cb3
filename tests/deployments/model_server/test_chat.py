"""A chat model, through OpenAI's real client and through `sft chat`."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from unittest.mock import Mock, patch

import openai
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import sft
from sft_core.base.errors import BadInput, Failure
from sft_core.config.recipe import Request
from sft_core.evaluation.row_lists import written_answers
from sft_core.host.child import Child, results_of
from sft_core.inference import replicas
from sft_core.inference.engine import Engine
from sft_core.objectives.base import SamplingOptions
from sft_core.reports import markdown
from sft_core.reports.terminal import plain
from sft_core.serving.conversation import chat_query
from sft_core.serving.locate import Locator
from sft_core.serving.service import ModelService
from tests.support.commands import User, invoke, wait_for
from tests.support.engines import children_in_process
from tests.support.rows import write_jsonl
from tests.support.verifiers import Stable, worded

KEY = "a-key-for-the-server"
ANSWERS = ("hello 中文 world 🙂 good", "The answer is good\n\nYes")
ROWS = [
    {"prompt": f"{('Question', 'model')[n % 2]} {n}", "response": ANSWERS[n % 2]} for n in range(60)
]


def user_turn(text):
    return {"role": "user", "content": text}


CONVERSATIONS = [
    [user_turn("Question 100")],
    [
        {"role": "developer", "content": "Be good."},
        user_turn([{"type": "text", "text": "model 7"}]),
    ],
    [user_turn("model 1"), {"role": "assistant", "content": "Yes"}, user_turn("Question 3")],
]


@pytest.fixture(scope="module")
def stable(tmp_path_factory, model_folder):
    stable = Stable(tmp_path_factory.mktemp("chat"), model_folder(), ROWS, "chat")
    stable.promote(steps=80)
    stable.user = User(stable.folder, SFT_MODEL_KEY=KEY)
    with patch.dict("os.environ", SFT_HOME=str(stable.home.root)), children_in_process():
        yield stable


@pytest.fixture(scope="module")
def client(stable):
    with stable.user.serving_model("mine.yaml") as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


def predicted(stable, messages, **options):
    return sft.predict(stable.file, [{"messages": messages}], **options)[0]


def ask(client, messages=CONVERSATIONS[0], **options):
    return client.chat.completions.create(model="any", messages=messages, **options)


def pieces(chunks, index=0):
    choices = (it for chunk in chunks for it in chunk.choices if it.index == index)
    return [it.delta.content for it in choices if it.delta.content]


@pytest.mark.parametrize("limit", [None, 9])
@pytest.mark.parametrize("messages", CONVERSATIONS)
def test_the_client_gets_what_predict_gives_streaming_or_not(stable, client, messages, limit):
    ours = predicted(stable, messages, max_new_tokens=limit)
    whole = ask(client, messages, max_tokens=limit)
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = list(ask(client, messages, max_completion_tokens=limit, **streamed))
    reason = "length" if ours["cut_off"] else "stop"

    assert whole.choices[0].message.content == "".join(pieces(chunks)) == ours["response"]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert whole.choices[0].finish_reason == chunks[-2].choices[0].finish_reason == reason
    assert whole.usage == chunks[-1].usage and whole.usage.completion_tokens == ours["tokens"]
    assert [whole.model] == [each.id for each in client.models.list()]


def test_a_stream_comes_in_pieces_and_none_has_half_a_character(client):
    found = pieces(ask(client, stream=True))

    assert len(found) > 3 and "".join(found) in ANSWERS


def test_the_prompt_is_counted_as_the_tokenizer_counts_it(model_folder, client):
    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    ids = tokenizer.apply_chat_template(CONVERSATIONS[2], add_generation_prompt=True).input_ids

    assert ask(client, CONVERSATIONS[2], max_tokens=1).usage.prompt_tokens == len(ids)


def test_no_part_of_a_stop_text_is_streamed(client):
    whole = ask(client).choices[0].message.content
    stop = whole[len(whole) // 2 :][:4]

    assert "".join(pieces(ask(client, stop=stop, stream=True))) == whole.partition(stop)[0]


def test_a_seed_gives_the_same_choices_alone_streamed_or_among_other_callers(client):
    def sampled(seed, **options):
        return ask(client, temperature=1.5, n=2, max_tokens=12, seed=seed, **options)

    alone = [each.message.content for each in sampled(5).choices]
    chunks = list(sampled(5, stream=True))
    with ThreadPoolExecutor(4) as threads:
        replies = threads.map(sampled, [5, 50, None, None])
        same, *others = ([each.message.content for each in it.choices] for it in replies)

    assert alone == same == ["".join(pieces(chunks, index)) for index in (0, 1)]
    assert len({*alone, *(text for each in others for text in each)}) == 8


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "does not take tools"),
        ({"response_format": {"type": "json_object"}}, "does not take response_format"),
        ({"max_tokens": 10**6}, "max_tokens"),
        ({"messages": CONVERSATIONS[2][:2]}, "the last message is the assistant's"),
        ({"messages": [user_turn([{"type": "image_url", "image_url": {"url": "x"}}])]}, "image"),
        ({"messages": [user_turn("hello " * 9000)]}, "too long"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_cause(client, options, message, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, stream=stream, **options)

    assert message in refusal.value.body["message"]


def test_the_model_stops_writing_for_a_caller_who_has_left(stable):
    locator, heard = Locator(Request(recipe=str(stable.file))).of_base(), []
    with pytest.MonkeyPatch.context() as real, ModelService(locator, "library") as service:
        real.setattr(replicas, "Child", Child)
        real.setattr(replicas, "results_of", results_of)
        service.load()
        query = chat_query(service.served, CONVERSATIONS[0], 1500, SamplingOptions())
        with service.listening(heard.append) as stream:
            order = service.submit([query._replace(stream=stream)])
            wait_for(lambda: heard, every=0.001)
        [left], [whole] = order.result(), service.submit([query]).result()

    assert left["tokens"] < whole["tokens"] == 1500 and whole["response"].startswith(heard[-1])


def test_it_needs_the_key_and_takes_settings_that_change_nothing(client):
    with pytest.raises(openai.AuthenticationError):
        ask(client.with_options(api_key="another"))

    assert ask(client, frequency_penalty=0, tools=[], user="me", top_p=None, max_tokens=1).choices
    assert ask(client, temperature=1e-40).choices == ask(client).choices


def test_chat_goes_on_from_its_own_answers_and_shows_the_bases_beside_them(stable):
    options = ("--against", "base", "--max-new-tokens", 30)
    chat = stable.user.start(
        "sft", "chat", "mine.yaml", *options, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    printed, _ = chat.communicate("model 1\nQuestion\\\n3\n/clear\n\nmodel 1\n")
    first = predicted(stable, [user_turn("model 1")], max_new_tokens=30)["response"]
    turns = [
        user_turn("model 1"),
        {"role": "assistant", "content": first},
        user_turn("Question\n3"),
    ]
    second = predicted(stable, turns, max_new_tokens=30)["response"]
    base = predicted(stable, turns, max_new_tokens=30, base=True)["response"]
    tag, *_ = printed.partition("\n")
    answers = [each.split("\nbase:\n") for each in printed.split(f"{tag}\n")[1:]]

    assert chat.returncode == 0 and tag.startswith("v1-")
    assert [ours for ours, _ in answers] == [first, second, first]
    assert answers[1][1] == f"{plain(base).plain}\n" and answers[0][1] == answers[2][1]


def test_base_is_the_untrained_model_with_or_without_a_champion(stable, model_folder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    turns = tokenizer.apply_chat_template(
        CONVERSATIONS[0], add_generation_prompt=True, return_tensors="pt"
    )
    ids = AutoModelForCausalLM.from_pretrained(model_folder()).generate(**turns, max_new_tokens=6)
    file = write_jsonl(tmp_path / "new.jsonl", [{"prompt": "Question 100"}])
    command = ("predict", stable.file, "--base", "--input", file, "--max-new-tokens", 6)

    for home in (stable.home.root, tmp_path / "empty"):
        with patch.dict("os.environ", SFT_HOME=str(home)):
            assert json.loads(invoke(*command).stdout)["response"] == tokenizer.decode(ids[0, -6:])


def test_a_report_shows_what_both_models_write_for_held_out_prompts(stable):
    found = stable.assessment
    text = markdown.render(list(written_answers(found.held_out, found.table, "Base model")))
    asked = re.findall(r"user\n(.*)\nassistant", text)

    assert len(asked) == 4 and text.count("Base model, ") == 4
    for base in (False, True):
        rows = [{"prompt": each} for each in asked]
        written = found.held_out.theirs if base else found.held_out.ours
        expected = sft.predict(stable.file, rows, base=base, max_new_tokens=128)
        assert sorted(written.written_text.dropna()) == sorted(it["response"] for it in expected)


def test_a_model_that_fails_to_write_for_the_report_is_still_judged(stable, monkeypatch, caplog):
    monkeypatch.setattr(Engine, "generate", Mock(side_effect=Failure("Out of memory.")))
    (other := copy(stable)).validate()

    assert "loss" in other.validation.metrics and "will not show what the candidate" in caplog.text
    assert not list(written_answers(other.assessment.held_out, other.assessment.table, "Champion"))


def test_a_verifier_does_not_chat(stable, model_folder, tmp_path):
    (verifier := Stable(tmp_path, model_folder(), worded(10))).promote()

    with (
        patch.dict("os.environ", SFT_HOME=str(verifier.home.root)),
        pytest.raises(BadInput, match="is no chat model: its objective is verifier"),
    ):
        invoke("chat", verifier.file)
