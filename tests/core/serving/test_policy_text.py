import pytest

from sft_core.base.errors import Unusable
from sft_core.serving.policy import Policy, completion_in, question_of, says_something, solution_of
from sft_core.serving.queries import NoSolution
from tests.support.policies import ANSWER, EACH_REASONER, THOUGHT, reasoner
from tests.support.templates import NAMES, save_tokenizer, stops_of, tokenizer_of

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
    policy = Policy.of(tokenizer)
    for before, prompt in prompts:
        question = question_of(prompt)
        assert question_of(prompt, policy) == question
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
    accents = "\u0301\u0316" * 1_000_000
    assert completion_in(f"Why? a{accents}", "Why?\n") == f"a{accents}"


def said(content, **more):
    return [{"role": "assistant", "content": content, **more}]


@EACH_REASONER
def test_reasoning_alone_is_no_solution_and_a_whole_answer_is_one(name):
    model, asked = reasoner(name), [{"role": "user", "content": QUESTION}]
    policy, prompt = Policy.of(model.tokenizer, model.options), model.prompt(asked)

    def ways(written):
        """As OpenRLHF gives it, with and without the policy, and as TRL does."""
        ids = model.tokenizer.encode(written, add_special_tokens=False)
        bare = model.tokenizer.decode(ids, skip_special_tokens=True)
        yield from ((prompt, written), (prompt, written, policy), (asked, said(written), policy))
        yield from ((prompt, bare, policy, ids), (asked, said(bare), policy, ids))

    for written in (model.thinking, model.thought, model.thought + model.end):
        for way in ways(written):
            with pytest.raises(NoSolution, match="no answer after its reasoning"):
                solution_of(*way)
    for way in ways(model.whole + model.end):
        assert solution_of(*way).removeprefix("<think>\n") == f"{THOUGHT}\n</think>\n\n{ANSWER}"


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4_v10", "deepseekv3_v5", "glm5"])
def test_with_thinking_switched_off_a_plain_answer_is_a_solution(name):
    policy = Policy.of(tokenizer_of(name), {"enable_thinking": False, "thinking": False})

    assert solution_of([{"role": "user", "content": "Which?"}], said("4"), policy) == "4"


def test_a_template_that_nobody_has_seen_is_read_by_its_own_marks():
    tokenizer = tokenizer_of("qwen2_5")
    tokenizer.chat_template = (
        "{% for m in messages %}<|from|>{{ m.role }}: {% if m.thinking %}((({{ m.thinking }}))) "
        "{% endif %}{{ m.content }}<|over|>{% endfor %}"
        "{% if add_generation_prompt %}<|from|>assistant: {% endif %}"
    )
    policy = Policy.of(tokenizer)
    prompt = f"<|from|>system: Hi<|over|><|from|>user: {QUESTION}<|over|><|from|>assistant: "

    assert question_of(prompt, policy) == QUESTION
    assert solution_of(prompt, "(((3))) 4", policy) == "<think>\n3\n</think>\n\n4"
    with pytest.raises(NoSolution):
        solution_of(prompt, "(((3", policy)
    with pytest.raises(Unusable, match="no user turn that sft can find"):
        question_of(prompt.replace("user", "human"))


def test_reasoning_that_the_job_began_or_the_trainer_took_out_is_told_apart():
    begun = "<｜User｜>Use <think> tags.<｜Assistant｜><think>\nOkay,"
    model, asked = reasoner("deepseek_r1_distill"), [{"role": "user", "content": "Which?"}]
    policy, ids = Policy.of(model.tokenizer), model.tokenizer.encode(model.whole)

    with pytest.raises(NoSolution):
        solution_of(begun, " it is 4")
    assert solution_of("<｜User｜>Use <think> tags.<｜Assistant｜>", "4") == "4"
    assert solution_of(asked, said("4", reasoning_content="3"), policy).endswith("</think>\n\n4")
    assert solution_of(asked, said("4"), policy, ids) == "4"  # The user's own function cut it.


def test_reasoning_whose_end_was_dropped_in_decoding_is_an_error_and_no_zero():
    with pytest.raises(Unusable, match="skip_special_tokens=False") as refusal:
        solution_of("Which?", "thought\nIt is 3\n4")

    assert not isinstance(refusal.value, NoSolution)
    assert solution_of("Which?", "thought\n4<|im_end|>") == "thought\n4"


@pytest.mark.parametrize(
    "answer",
    [
        r"\boxed{}", r"$$\boxed{\text{ }}$$", r"\[\boxed{\quad}\]", r"\boxed{?}", r"\boxed{\ldots}",
        "<answer></answer>", "<answer>\n</answer>", "<solution/>", ":", "...", "####", "** **", "=",
        "\u200b", "\ufeff\u2060", "\u3164", "\u2800", "\0", "&nbsp;", "<br>", "```python\n```",
        r"The final answer is $\boxed{}$.", "**Answer:**", "So the answer is", "A:", "答案是：",
        r"\begin{align*}\end{align*}", r"\frac{}{}", "<|endoftext|>.",
    ],
    ids=ascii,
)  # fmt: skip
def test_an_empty_place_for_an_answer_says_nothing(answer):
    assert not says_something(answer)
    assert says_something(f"{answer} 4")


@pytest.mark.parametrize(
    "answer",
    [
        "0", "x", "A", "No", "四", "½", "π", "∞", r"\pi", r"\boxed{\emptyset}", r"\boxed{>}",
        r"\boxed{\{\}}", r"\boxed{\text{A}}", "<answer>-</answer>", "a<b>c", "<x>", r"\leftarrow",
    ],
    ids=ascii,
)  # fmt: skip
def test_the_shortest_answers_say_something(answer):
    assert says_something(answer)
