"""What a user can ask of a template, and what carries no loss."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from sft_core.base.errors import BadInput, Unusable
from sft_core.config.layers import merge
from sft_core.data.example import Example
from sft_core.release.card import usage_example
from sft_core.store.models import ModelPin, ModelRecord, RowForm, StoredRecipe
from sft_core.text.encoding import Encoder, TokenizeSettings
from sft_core.text.profile import Profile
from sft_core.text.rendering import Renderer, TemplateSettings, check_options
from sft_core.text.report import marked, stretches
from sft_core.text.turns import end_ids
from tests.support.pipeline import Prepared, recipe_of
from tests.support.reading import read
from tests.support.rows import write_jsonl
from tests.support.templates import save_tokenizer
from tests.support.turns import TOOL, answer, call, result, system, user

PLAIN = [user("Q"), answer("A")]
NO_THINKING = {"enable_thinking": False}


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    """The row's sequences, with what is trained between ⟦ and ⟧; or why it is set aside."""
    folder = tmp_path_factory.mktemp("turns")

    def show(template, row, stops=None, to_score=None, **changes):
        save_tokenizer(template, folder, stops)
        file = write_jsonl(folder / "a.jsonl", [{"messages": row} if type(row) is list else row])
        settings = merge({"data": {"train_on": "response", "max_length": None}}, changes)
        recipe = recipe_of("chat", folder, file, **settings)
        template_settings = TemplateSettings.of(recipe).but(rows_text_only=to_score)
        encoder = Encoder(TokenizeSettings.of(recipe.data), folder)
        [example] = read(file, verdict=recipe.data.verdict)
        assert isinstance(example, Example), example
        try:
            rendered = Renderer(template_settings, Profile.read(folder), "T").render(example)
        except Unusable as reason:
            return str(reason)
        [encoded] = encoder.encode([rendered], [example.label or 0])
        return "".join(
            marked(stretches(encoder.tokenizer, each.ids, [label >= 0 for label in each.labels]))
            for each in encoded.sequences
        )

    return show


def trained(text):
    return [piece.partition("⟧")[0] for piece in text.split("⟦")[1:]]


def test_options_reach_the_template_and_a_rows_own_win(shown):
    off, on = "<think>\n\n</think>\n\n⟦A<|im_end|>⟧", "⟦<think>\n\n</think>\n\nA<|im_end|>⟧"
    model, row = {"template_options": NO_THINKING}, {"messages": PLAIN}

    assert shown("qwen3", PLAIN).endswith(on)
    assert shown("qwen3", PLAIN, model=model).endswith(off)
    assert shown("qwen3", row | {"chat_template_kwargs": NO_THINKING}).endswith(off)
    own = {"chat_template_kwargs": {"enable_thinking": True}}
    assert shown("qwen3", row | own, model=model).endswith(on)


@pytest.mark.parametrize(
    ("template", "given", "read"),
    [
        ("qwen3", "enable_thinkng", "enable_thinking"),
        ("qwen3", "thinking", "enable_thinking"),
        ("deepseekv3_v5", "enable_thinking", "thinking"),
    ],
)
def test_an_option_that_misses_the_templates_own_is_refused(tmp_path, template, given, read):
    save_tokenizer(template, tmp_path)
    profile = Profile.read(tmp_path)
    check_options({read: False, "for_another_model": 1}, profile)

    with pytest.raises(BadInput, match=rf"template_options\.{given}: .* does read {read}"):
        check_options({given: False}, profile)


@pytest.mark.parametrize(
    ("template", "switch"), [("qwen3_5_nothink", "enable_thinking"), ("deepseekv3_v5", "thinking")]
)
def test_the_option_that_a_refusal_names_makes_room_for_reasoning(shown, template, switch):
    row = [PLAIN[0], PLAIN[1] | {"reasoning_content": "R"}]
    with_room = shown(template, row, model={"template_options": {switch: True}})

    assert f"--set model.template_options.{switch}=true" in shown(template, row)
    assert trained(with_room)[0].startswith("R\n</think>\n\nA")


@pytest.mark.parametrize("template", ["gemma", "gptoss"])
def test_a_system_turn_with_no_place_is_folded_by_the_setting_that_is_named(shown, template):
    row = [system("S"), {"role": "developer", "content": "D"}, *PLAIN]

    assert "--set data.fold_system=true" in shown(template, row)
    folded = shown(template, row, data={"fold_system": True})
    assert folded == shown(template, [user("S\n\nD\n\nQ"), PLAIN[1]])


def test_think_tags_go_to_the_channel_of_a_model_that_has_none(shown):
    [tagged] = trained(shown("gptoss", [PLAIN[0], answer("<think>\nR\n</think>\n\nA")]))

    assert [tagged] == trained(shown("gptoss", [PLAIN[0], PLAIN[1] | {"thinking": "R"}]))
    assert tagged.startswith("<|channel|>analysis<|message|>R<|end|>")


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_nothink", "deepseek_r1_distill", "laguna"])
def test_an_answer_that_only_speaks_of_think_tags_stays_whole(shown, template):
    text = "Write <think> first and </think> last."

    assert text in trained(shown(template, [PLAIN[0], answer(text)]))[0]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen3_5_think", "<think>\n⟦Yes.\n</think><|im_end|>⟧"),
        ("qwen3", "⟦<think>\n\n</think>\n\nYes.<|im_end|>⟧"),
        ("glm5", "<think>⟦Yes.\n</think><|endoftext|>⟧"),
    ],
)
def test_a_verdict_stays_first_in_an_open_think_block(shown, template, expected):
    assert shown(template, [PLAIN[0], answer("Yes.")], data={"verdict": True}).endswith(expected)


def test_a_call_ends_once_though_the_model_does_not_list_that_stop(shown):
    row = {"messages": [PLAIN[0], call("Oslo")], "tools": [TOOL]}

    assert shown("gptoss", row, stops=()).endswith('{"city": "Oslo"}<|call|>⟧')


def test_a_greeting_is_trained_only_where_something_comes_before_it(shown):
    assert trained(shown("qwen2_5", [answer("Hi"), *PLAIN])) == ["A<|im_end|>"]
    assert trained(shown("qwen2_5", [system("S"), answer("Hi"), *PLAIN]))[0] == "Hi<|im_end|>"


def test_plain_text_is_trained_whole_with_no_template(shown):
    assert shown("qwen3", {"text": "Some prose."}) == "⟦Some prose.<|im_end|>⟧"


def test_with_every_token_trained_a_turn_of_weight_zero_is_not(shown):
    row = [user("Q"), answer("5") | {"weight": 0}, user("Again") | {"train": False}, answer("4")]

    assert shown("llama3", row, data={"train_on": "all"}).endswith(
        "Q<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n⟧5<|eot_id|>"
        "⟦<|start_header_id|>user<|end_header_id|>\n\n⟧Again⟦<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n4<|eot_id|>⟧"
    )


@settings(max_examples=60)
@given(
    template=st.sampled_from(["qwen3", "qwen3_5_think", "gptoss", "glm4moe", "mistral_large_4"]),
    flags=st.lists(st.booleans(), min_size=3, max_size=3),
)
def test_a_turn_of_weight_zero_is_never_trained_and_the_others_always(shown, template, flags):
    said = [answer("Zebra") | {"thinking": "Quokka"}, call("Yak"), answer("Xerus")]
    first, second, third = (
        turn | {"weight": int(on)} for turn, on in zip(said, flags, strict=True)
    )
    turns = [
        user("Wolf"),
        first,
        user("Vole"),
        second,
        result(),
        third,
        user("Urial"),
        answer("End"),
    ]
    text = "".join(trained(shown(template, turns, data={"train_on": "all"})))

    assert [word in text for word in ("Zebra", "Yak", "Xerus")] == flags
    assert ("Quokka" in text) == flags[0] and all(w in text for w in ("Wolf", "Vole", "Urial"))


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "gptoss", "mistral_medium_3_5_v2"])
@pytest.mark.parametrize(
    ("train_on", "expected"), [("all", "final.answer.think.user."), ("response", "answer.think.")]
)
def test_models_are_compared_on_the_rows_text_and_on_no_preamble(
    shown, template, train_on, expected
):
    row = [user("user."), answer("think."), user("final."), answer("answer.")]
    scored = "".join(trained(shown(template, row, to_score=True, data={"train_on": train_on})))
    for end in ("<|im_end|>", "<|return|>", "</s>"):
        scored = scored.replace(end, "")

    assert sorted(scored.split(".")) == sorted(expected.split("."))


def test_only_special_tokens_are_inherited_as_stops(home, model_folder, tmp_path):
    folder = shutil.copytree(model_folder("llama3"), tmp_path / "model")
    ids = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids
    own = ids(["#", "<|start_header_id|>"])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": own}))
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": f"hello {n}"} for n in range(50)])
    tokenizer = Prepared(home, recipe_of("chat", folder, data)).inputs.tokenizer.path

    assert end_ids(tokenizer) == ids(["<|eot_id|>", "<|end_of_text|>", "<|start_header_id|>"])


@pytest.mark.parametrize("template", ["gptoss", "qwen3"])
def test_the_card_builds_the_trained_prompt_with_its_date_and_options(shown, tmp_path, template):
    tokenizer, model = save_tokenizer(template, tmp_path), {"template_options": NO_THINKING}
    recipe = recipe_of("chat", tmp_path, "a.jsonl", model=model)
    form, base = RowForm(kind="pair", labelled=False), ModelPin(name="base", revision="")
    origin = ModelRecord(id="", recipe=StoredRecipe.of(recipe), base=base, form=form)
    code = usage_example(origin, tmp_path, "repo", is_adapter=False)
    names = {"tokenizer": tokenizer}
    exec(code[code.index("row = ") : code.index("ids = ")], names)
    expected = shown(template, [user(names["prompt"]), answer("A")], model=model)

    assert names["text"] == expected.partition("⟦")[0]
