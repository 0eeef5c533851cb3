import pytest

from sft_core.base.errors import Unusable
from sft_core.loaded.policy_text import completion_in, question_of, solution_of
from tests.support.templates import NAMES, save_tokenizer, stops_of

QUESTION = "If |x| < 3 and <b>y</b> > 2,\n\nwhat does the user owe? [1]"
SOLUTION = "As <|x|> < 3, it is <answer>4</answer>"


def prompts_of(tokenizer):
    """As OpenRLHF writes them: alone, after a system turn, and after an earlier exchange."""
    earlier = [("user", "Hello?"), ("assistant", "Hello.")]
    for before in ([], [("system", "Be brief.")], earlier):
        for wrap in (str, lambda text: [{"type": "text", "text": text}]):
            turns = [
                {"role": r, "content": wrap(text)} for r, text in (*before, ("user", QUESTION))
            ]
            try:
                prompt = tokenizer.apply_chat_template(
                    turns, tokenize=False, add_generation_prompt=True
                )
            except Exception:
                continue
            if QUESTION in prompt:
                yield before, prompt
                break


@pytest.mark.parametrize("name", NAMES)
def test_the_question_and_the_solution_are_found_under_every_template(name, tmp_path):
    tokenizer = save_tokenizer(name, tmp_path)
    prompts = list(prompts_of(tokenizer))

    assert prompts
    for before, prompt in prompts:
        question = question_of(prompt)
        # Some templates put the system turn inside the user's.
        assert question == QUESTION or (len(before), question) == (1, f"Be brief.\n\n{QUESTION}")
        written = f"Hm.\n</think>\n\n{SOLUTION}"
        for stop in stops_of(name):
            ids = tokenizer.encode(prompt + written + stop, add_special_tokens=False)
            query = tokenizer.decode(ids, skip_special_tokens=False)
            assert solution_of(prompt, completion_in(query, prompt)) == written


@pytest.mark.parametrize(
    ("query", "prompt"),
    [
        ("<s> [INST] Why? [/INST] So.</s>", "[INST] Why? [/INST]"),
        ("<|user|> Why?<|end|><|assistant|> So.</s>", "<|user|>\nWhy?<|end|>\n<|assistant|>\n"),
        ("Caf\u00e9?So.</s>", "Cafe\u0301?"),
    ],
)
def test_a_prompt_that_the_tokenizer_has_respelled_is_still_cut_off(query, prompt):
    assert completion_in(query, prompt) == "So.</s>"


@pytest.mark.parametrize("query", ["is 2 + 2? 4", "What is 2 + 3? 4", "What is", ""])
def test_a_query_that_lacks_its_prompt_is_refused(query):
    with pytest.raises(Unusable, match="does not start with its prompt"):
        completion_in(query, "What is 2 + 2? ")


def test_a_question_may_hold_what_looks_like_a_token():
    prompt = "<|im_start|>user\nIs <|psi> <s>big</s>?<|im_end|>\n<|im_start|>assistant\n"

    assert question_of(prompt) == "Is <|psi> <s>big</s>?"


def test_a_tools_result_is_not_the_question(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {}}}
    turns = [{"role": "user", "content": QUESTION}, {"role": "assistant", "tool_calls": [call]}]
    turns.append({"role": "tool", "content": "4"})
    options = {"tokenize": False, "add_generation_prompt": True}
    prompt = save_tokenizer("qwen2_5", tmp_path).apply_chat_template(turns, **options)

    assert question_of(prompt) == question_of(turns) == QUESTION


def test_a_text_without_a_template_is_the_question():
    for text in (
        QUESTION,
        "User: hello\nAssistant:",
        " Why? \n",
        "Is <s>it</s> in <user>a</user>?",
    ):
        assert question_of(text) == question_of(f"<|begin_of_text|>{text}") == text


def test_a_text_of_nothing_but_tokens_or_spaces_is_read_in_one_pass():
    for filler in ("<|endoftext|>", " ", "<|", "User: ", "\nUser: ", "<|user|>"):
        text = filler * 200_000
        assert question_of(f"{text}a").endswith("a")
        assert solution_of("", f"a{text}").startswith("a")
