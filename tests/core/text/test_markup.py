import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sft_core.data.reasoning import KNOWN, Markup, split
from sft_core.text.chat_template import markup_of
from sft_core.text.profile import Profile
from tests.support.policies import ANSWER, EACH_REASONER, THOUGHT, reasoner

ASKED = [{"role": "user", "content": "Which?"}]


def learnt_from(template, special=(), **options):
    fields = {"named_tokens": {"eos_token": "<eos>"}, "first_ids": (), "max_length": None}
    tokens = {"special_tokens": special, "added_tokens": special}
    profile = Profile(chat_template=template, tools_template=None, **fields, **tokens)
    return markup_of(profile, options)


@EACH_REASONER
def test_every_reasoning_template_is_split_with_and_without_its_tokenizer(name):
    policy = reasoner(name)
    own = markup_of(Profile.of(policy.tokenizer, None), policy.options)

    assert Markup.model_validate_json(own.model_dump_json()) == own
    assert own.starts_open == (policy.thinking == THOUGHT)
    known = (each.after(policy.prompt(ASKED)) for each in KNOWN)
    for markup in (own, next((each for each in known if each.starts_open), None)):
        assert split(policy.whole, markup) == (THOUGHT, ANSWER, "finished")
        assert split(policy.thinking, markup) == (THOUGHT, "", "unfinished")
        assert split(policy.thought, markup) == (THOUGHT, "", "finished")
    assert split(policy.whole) == (THOUGHT, ANSWER, "finished")
    stopped = policy.whole.partition(own.closing)[0] + own.closing
    assert split(stopped, own) == (THOUGHT, "", "finished")


def test_a_markup_that_nobody_has_seen_is_learnt_from_its_template():
    turns = "{% for m in messages %}@{{ m.role }}\nTURN@end\n{% endfor %}"
    prompt = "{% if add_generation_prompt %}@assistant\n{{ '<muse>' if deep }}{% endif %}"
    field = "{% if m.thinking %}<muse>{{ m.thinking }}<speak>{% endif %}{{ m.content }}"
    written = turns.replace("TURN", field) + prompt
    deleted = turns.replace("TURN", "{{ m.content.split('</muse>')[-1] }}") + prompt

    assert learnt_from(written) == Markup(opening="<muse>", closing="<speak>")
    assert learnt_from(deleted) == Markup(opening="<muse>", closing="</muse>")
    assert split("<muse>3<speak>4", learnt_from(written)) == ("3", "4", "finished")
    assert split("3", learnt_from(written, deep=True)) == ("3", "", "unfinished")
    assert split("3</muse>4", learnt_from(deleted, deep=True)) == ("3", "4", "finished")
    assert learnt_from(written, ("<speak>", "<other>")).needs_special_tokens
    assert learnt_from(turns.replace("TURN", "{{ m.content }}")) == learnt_from(None) == Markup()


@pytest.mark.parametrize(
    ("completion", "parts"),
    [
        (" It is 4.", ("", " It is 4.", "absent")),
        ("3</think>\n\n4", ("3", "4", "finished")),
        ("<think>3</think>4<think>5", ("3\n45", "", "unfinished")),
        ("<think>3[/THINK]4", ("3[/THINK]4", "", "unfinished")),
        ("<think>3</think>[THINK]4", ("3\n4", "", "unfinished")),
        ("<|START_THINKING|>3<|END_THINKING|>4", ("3", "4", "finished")),
        ("<|channel|>final<|message|>4", ("", "4", "absent")),
        ("<|channel|>commentary<|message|>4", ("<|message|>4", "", "unfinished")),
        ("4<|end|>", ("", "4<|end|>", "absent")),
        ("analysisWe need 3.assistantfinal4", ("We need 3.", "4", "finished")),
        ("analysisWe need 3.", ("We need 3.", "", "unfinished")),
        (" to=self3assistant to=user4", ("3", "4", "finished")),
        ("thought\n3\n4", ("3\n4", "", "unknown")),
        ("analysis shows 4", ("", "analysis shows 4", "absent")),
        ("thoughtful: 4", ("", "thoughtful: 4", "absent")),
        ("finally, 4", ("", "finally, 4", "absent")),
    ],
)
def test_a_completion_of_an_unknown_model(completion, parts):
    assert split(completion) == parts


def test_another_models_bare_words_mean_nothing_once_the_template_is_known():
    assert split("thought\n4", Markup()).state == split("analysis4", Markup()).state == "absent"


@given(st.data())
def test_no_answer_holds_a_mark_or_anything_from_before_one(data):
    marks = [mark for each in KNOWN for mark in (each.opening, each.answer_header or each.closing)]
    pieces = data.draw(st.lists(st.sampled_from([*marks, "a", " "]), max_size=8))
    answer = split("".join(pieces)).answer

    assert "".join(pieces).endswith(answer) and not any(mark in answer for mark in marks)


def test_a_text_of_nothing_but_marks_is_read_in_one_pass():
    for each in KNOWN:
        text = (each.opening + each.closing + each.answer_header) * 100_000
        assert split(f"{text}4").answer == "4"


def test_it_imports_no_model_library():
    code = "import sys, sft_core.text.turns; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
