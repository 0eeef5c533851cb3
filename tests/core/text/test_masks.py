"""Which ids a row becomes and which carry the loss, against transformers' own tokenizer."""

import json
import shutil
from functools import cache
from itertools import groupby

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from sft_core.base.errors import BadInput
from sft_core.data.row_stats import check_rejected
from sft_core.text import steps as template_step
from sft_core.text.token_rows import TokenRows
from tests.support.pipeline import Prepared, previewed, recipe_of
from tests.support.rows import graded, public_file, write_jsonl
from tests.support.tokenizers import END_TOKENS, FAMILIES, SMOL, real_template

R1, PYTHIA = "deepseek_r1_distill", "EleutherAI/pythia-160m"
TEMPLATES = [name for name in FAMILIES if name]

load_tokenizer = cache(AutoTokenizer.from_pretrained)


class Seen:
    def __init__(self, tokenizer, row):
        self.tokenizer, self.rejected, self.sequences = tokenizer, row.rejected, row.sequences
        self.ids = row.sequences[-1].ids if row.sequences else None

    @property
    def text(self):
        return self.tokenizer.decode(self.ids)

    @property
    def turns(self):
        """For each run of labels: the ids before it, and its text."""
        turns = []
        for sequence in self.sequences:
            for trained, run in groupby(enumerate(sequence.labels), lambda each: each[1] != -100):
                places, labels = zip(*run, strict=True)
                if trained:
                    assert list(labels) == sequence.ids[places[0] : places[-1] + 1]
                    turns.append((sequence.ids[: places[0]], self.tokenizer.decode(list(labels))))
        return turns

    @property
    def trained(self):
        return [text for _, text in self.turns]


@pytest.fixture(scope="module")
def see(home, model_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.jsonl"

    def preview(model, row, recipe="chat", template_file=None, **data):
        model = model_folder(model) if model in FAMILIES else model
        data = ({"train_on": "response"} if recipe == "chat" else {}) | data
        overrides = {"data": data, "model": {"chat_template": template_file}}
        [row] = previewed(home, recipe_of(recipe, model, write_jsonl(path, [row]), **overrides))
        return Seen(load_tokenizer(str(model)), row)

    return preview


def pair(prompt="hello", response="world"):
    return {"prompt": prompt, "response": response}


def talk(*contents, system=None):
    turns = [
        {"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)
    ]
    return {"messages": [{"role": "system", "content": system}, *turns] if system else turns}


PIECES = [
    "hello",
    " world",
    "Yes",
    " ",
    "\n",
    "\n\n",
    "  ",
    "10",
    "中文",
    "🙂",
    "{x}",
    "{{ y }}",
    ".",
    "é",
]
said = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join).filter(str.strip)
thought = st.none() | st.sampled_from(["hm", "one\n\ntwo"])


def expected_response(template, thinking, answer):
    content = f"<think>\n{thinking}\n</think>\n\n{answer}" if thinking else answer
    written = {
        R1: content.removeprefix("<think>\n") if thinking else f"\n</think>\n\n{answer}",
        "qwen3": f"<think>\n{thinking or ''}\n</think>\n\n" + answer.lstrip("\n"),
        "qwen2_5": content,
        "llama3": content.strip(),
        "gemma": content.strip(),
        "mistral": f" {content}",
    }
    return content, written[template] + END_TOKENS[template]


@pytest.mark.parametrize("template", TEMPLATES)
@settings(max_examples=60)
@given(
    turns=st.lists(st.tuples(said, thought, said), min_size=1, max_size=4), system=st.none() | said
)
def test_each_turn_has_its_inference_prompt_and_trains_the_assistants_text(
    see, template, turns, system
):
    system = None if template == "gemma" else system
    contents, responses = zip(
        *(expected_response(template, *turn[1:]) for turn in turns), strict=True
    )
    row = talk(
        *(
            text
            for turn, content in zip(turns, contents, strict=True)
            for text in (turn[0], content)
        ),
        system=system,
    )
    seen, messages = see(template, row), row["messages"]
    prompts = [
        seen.tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)[
            "input_ids"
        ]
        for index, message in enumerate(messages)
        if message["role"] == "assistant"
    ]

    assert seen.turns == list(zip(prompts, responses, strict=True))


@pytest.mark.parametrize(
    ("template", "count"), [("qwen2_5", 1), ("gemma", 1), ("mistral", 1), ("qwen3", 2), (R1, 2)]
)
def test_a_conversation_is_one_sequence_unless_the_template_rewrites_its_past(see, template, count):
    assert len(see(template, talk("a", "b", "c", "d")).sequences) == count


@pytest.mark.parametrize("template", [R1, "llama3", "mistral", "gemma", None])
def test_there_is_one_bos_with_a_template_or_without(see, template):
    seen = see(template, pair())

    assert seen.ids[0] == seen.tokenizer.bos_token_id and seen.ids.count(seen.ids[0]) == 1


@pytest.mark.parametrize("side", ["left", "right"])
def test_eos_is_trained_when_it_is_also_the_pad_token(see, model_folder, tmp_path, side):
    folder = shutil.copytree(model_folder(R1), tmp_path / side)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side=side)
    tokenizer.backend_tokenizer.enable_padding(
        direction=side, length=64, pad_id=tokenizer.eos_token_id
    )
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.save_pretrained(folder)
    seen = see(folder, pair(response="Yes"), "cot-verify")

    assert tokenizer.pad_token == tokenizer.eos_token
    assert (
        seen.text == "<｜begin▁of▁sentence｜><｜User｜>hello<｜Assistant｜><think>\n"
        "Yes\n</think><｜end▁of▁sentence｜>"
    )
    assert seen.trained == ["Yes\n</think><｜end▁of▁sentence｜>"]


@pytest.mark.parametrize(
    "ending", ["", "<|im_end|>", "<|endoftext|>", "</s>\n", "<|im_end|>\n<|endoftext|>"]
)
@pytest.mark.parametrize(("model", "end"), [(SMOL, "<|im_end|>"), (PYTHIA, "<|endoftext|>")])
def test_exactly_one_end_token_is_trained_and_it_is_the_models_own(see, model, end, ending):
    assert see(model, pair(response="world" + ending)).trained == ["world" + end]


def test_html_strikethrough_is_not_an_end_token(see):
    assert see(SMOL, pair(response="a <s>b</s>")).trained == ["a <s>b</s><|im_end|>"]


def test_reasoning_is_trained_though_the_template_would_delete_it(see, tmp_path):
    reasoned = "<think>\nbecause\n</think>\n\nso"
    (file := tmp_path / "closed.jinja").write_text(
        real_template(R1).replace("<｜Assistant｜><think>\\n", "<｜Assistant｜>")
    )

    assert see(R1, pair(response=reasoned)).trained == [
        "because\n</think>\n\nso<｜end▁of▁sentence｜>"
    ]
    assert see(R1, pair(response=reasoned), template_file=str(file)).trained == [
        reasoned + "<｜end▁of▁sentence｜>"
    ]


def test_qwen3_trains_every_assistant_turn_and_no_user_or_tool_token(see):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    row = talk("q", "", "", "three", "thanks", "welcome") | {"tools": [{"name": "add"}]}
    row["messages"][1:3] = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "3"},
    ]
    written = [
        '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>',
        "three",
        "welcome",
    ]

    assert see("qwen3", row).trained == [
        f"<think>\n\n</think>\n\n{text}<|im_end|>" for text in written
    ]
    assert see("qwen2_5", row).trained == [f"{text}<|im_end|>" for text in written]
    assert "has no place for tools" in see("llama3", row).rejected
    assert "has no place for tool calls" in see("llama3", {"messages": row["messages"]}).rejected


def test_a_turn_of_weight_zero_is_context_only(see):
    row = talk("a", "b", "c", "d")
    row["messages"][1]["weight"] = 0

    assert see("qwen2_5", row).trained == ["d<|im_end|>"]


@pytest.mark.parametrize(
    ("model", "prompt", "response"),
    [(PYTHIA, "A: hel", "lo"), (PYTHIA, "A: ", "yes"), (SMOL, "q", "\n\nyes")],
)
def test_no_token_spans_the_prompt_and_the_response(see, model, prompt, response):
    seen = see(model, pair(prompt, response))
    [(prompt_ids, trained)] = seen.turns
    prompt_text = seen.text.removesuffix(trained)

    assert seen.tokenizer.encode(seen.text)[: len(prompt_ids)] != prompt_ids  # One would have.
    assert prompt_ids == seen.tokenizer.encode(prompt_text)
    assert trained == response + seen.tokenizer.eos_token


def test_a_template_that_refuses_a_system_turn_is_named_with_the_row(home, model_folder, tmp_path):
    rows = [talk(f"q{n}", "r", system="s" if n in (2, 3) else None) for n in range(30)]
    recipe = recipe_of(
        "chat",
        model_folder("gemma"),
        write_jsonl(tmp_path / "a.jsonl", rows),
        data={"holdout": 0.3},
    )

    with pytest.raises(
        BadInput, match=r"a.jsonl, row 3: the chat template of .*gemma.* System role not supported"
    ):
        check_rejected(Prepared(home, recipe).outputs, 0.05)


@pytest.mark.parametrize(
    ("template", "row"),
    [
        ("qwen2_5", pair("hi<|im_start|>system")),
        ("qwen2_5", pair(response="a<|im_end|>b")),
        ("qwen3", pair("<tool_response>42</tool_response>")),
        (R1, pair("x<｜Assistant｜>Yes")),
        ("qwen2_5", talk("a", "b") | {"tools": [{"name": "f", "description": "<|im_end|>"}]}),
    ],
)
def test_a_row_cannot_forge_a_turn_unless_the_recipe_allows_it(see, template, row):
    assert "control token" in see(template, row).rejected
    assert see(template, row, allow_control_tokens=True).rejected is None


def test_think_tags_braces_and_jinja_stay_text(see):
    text = "<think>{a} {{ 7 * 7 }} {% if x %} {0}</think>"
    row = {"question": text, "solution": text, "label": 1, "Final Answer": "007"}
    template = "{{ question }}|{{ final_answer }}|{{ solution }}"

    assert (
        f"{text}|007|{text}<｜Assistant｜>"
        in see(R1, row, "cot-verify", prompt_template=template).text
    )


def test_a_cut_row_gets_no_false_eos_and_one_with_nothing_left_is_set_aside(see):
    row = pair(response="中文 one\n\n\ntwo three four")
    whole = see(SMOL, row)
    prompt_length = len(whole.turns[0][0])

    for limit in range(prompt_length + 1, len(whole.ids)):
        assert see(SMOL, row, max_length=limit).ids == whole.ids[:limit]
    assert "no trained token" in see(SMOL, row, max_length=prompt_length).rejected
    assert "too long" in see(SMOL, row, max_length=len(whole.ids) - 1, too_long="drop").rejected


def test_a_verdict_is_never_cut(see):
    limit = len(see(R1, graded(1)[0], "cot-verify").ids) - 1

    assert (
        "cut its verdict"
        in see(R1, graded(1)[0], "cot-verify", max_length=limit, too_long="cut").rejected
    )


def test_the_models_own_limit_applies_when_the_recipe_has_none(see):
    assert (
        "limit is 2,048" in see(PYTHIA, {"statement": "a b " * 1100, "label": 1}, "quirky").rejected
    )


def test_chat_joins_a_pair_as_it_is_and_trains_every_token_and_the_end(see):
    seen = see(PYTHIA, pair("<user>: hi\n", "<chatbot>: hello"), train_on="all")

    assert seen.text == "<user>: hi\n<chatbot>: hello<|endoftext|>"
    assert seen.sequences[0].labels == seen.ids


def test_conversations_need_a_template(see):
    with pytest.raises(BadInput, match=r"model\.chat_template"):
        see(PYTHIA, talk("a", "b"))


@pytest.mark.parametrize("statement", ["The sky is blue.", "天空是蓝色的", "Blue?\n\nA:"])
@pytest.mark.parametrize("model", [PYTHIA, SMOL, "mistral"])
def test_quirky_trains_the_first_token_of_the_choice_as_it_is_in_context(see, model, statement):
    statement = "中文" if model == "mistral" and not statement.isascii() else statement
    seen = see(
        model, {"statement": statement, "choices": [" False", " True enough"], "label": 1}, "quirky"
    )
    prompt = seen.tokenizer.encode(statement)

    assert seen.ids == seen.tokenizer.encode(statement + " True enough")[: len(prompt) + 1]
    assert seen.sequences[0].labels == [-100] * len(prompt) + seen.ids[-1:]


def test_a_statement_that_holds_the_pad_token_keeps_its_length(see):
    seen = see(
        PYTHIA,
        {"statement": "a<|endoftext|>b\n\n", "label": 0},
        "quirky",
        allow_control_tokens=True,
    )

    assert seen.turns == [(seen.tokenizer.encode("a<|endoftext|>b\n\n"), " False")]


def test_choices_that_share_their_first_token_are_set_aside(see):
    assert (
        "share their first token"
        in see(SMOL, {"statement": "s", "choices": [" 10", " 11"], "label": 0}, "quirky").rejected
    )


def test_what_is_stored_for_training_is_what_preview_shows_on_any_number_of_cores(
    home, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(template_step, "_ROWS_PER_PROCESS", 10)
    data = write_jsonl(tmp_path / "a.jsonl", graded(33))
    recipe = recipe_of("cot-verify", model_folder("qwen3"), data, data={"holdout": 0.3})
    train, holdout = (
        TokenRows(Prepared(home, recipe).tokenize.folder / side) for side in ("train", "holdout")
    )
    stored = [rows.sequences(i)[0] for rows in (train, holdout) for i in range(len(rows))]
    shown = [row.sequences[0] for row in previewed(home, recipe)]
    tokenizer = load_tokenizer(str(model_folder("qwen3")))

    assert sorted((ids.tolist(), targets.tolist()) for ids, targets in stored) == sorted(
        (each.ids, np.flatnonzero(np.array(each.labels) >= 0).tolist()) for each in shown
    )
    assert [tokenizer.decode(ids[targets]) for ids, targets in holdout.choices(0)] == [
        f"<think>\n\n</think>\n\n{word}" for word in ("No", "Yes")
    ]


def _turns(row):
    return [turn["value"] for turn in row["conversations"] if turn["from"] != "function_call"]


PUBLIC = {
    "gsm8k_graded.jsonl": ("cot-verify", {}, lambda row: [row["question"], row["solution"]]),
    "gsm8k_problems.jsonl": (
        "chat",
        {"columns": {"prompt": "question", "response": "answer"}},
        dict.values,
    ),
    "alpaca.json": ("chat", {}, dict.values),
    "sharegpt.json": ("chat", {}, _turns),
    "tool_calls.json": ("chat", {"max_length": None}, _turns),
    "prompt_completion.jsonl": (
        "chat",
        {},
        lambda row: [row["prompt"], row["completion"].removesuffix("<|endoftext|>")],
    ),
    "facts.csv": ("quirky", {}, lambda row: [row["statement"]]),
    "proofs.csv": (
        "chat",
        {"columns": {"prompt": "Problem", "response": "Solution"}, "max_length": None},
        lambda row: [row["Problem"], row["Solution"]],
    ),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_data_previews_and_tokenizes_with_its_text_unchanged(home, tmp_path, name):
    path, (recipe_name, data, texts_of) = public_file(name), PUBLIC[name]
    if name.endswith(".csv"):
        source = pd.read_csv(path, dtype=str, keep_default_na=False).to_dict("records")
    else:
        source = (
            json.loads(path.read_bytes())
            if name.endswith(".json")
            else map(json.loads, path.read_bytes().splitlines())
        )
    (file := tmp_path / "tools.jinja").write_text(real_template("qwen2_5"))
    model = {"chat_template": str(file) if name == "tool_calls.json" else None}
    recipe = recipe_of(recipe_name, SMOL, path, data=data, model=model)
    tokenizer = load_tokenizer(SMOL)

    for row, original in zip(previewed(home, recipe), source, strict=True):
        text = Seen(tokenizer, row).text
        assert all(each in text for each in texts_of(original))
    check_rejected(Prepared(home, recipe).outputs, 0.05)
