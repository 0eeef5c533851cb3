"""The question and the solution in what an RL job sends, which is written for its policy.

Where the `Policy` is not known, its special tokens are told by their shape. The tests hold that to
every chat template that TRL ships.
"""

import re
from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

from sft_core.base.errors import BadInput, Unusable, excerpt
from sft_core.data.example import Message, with_think_tags
from sft_core.data.formats.turns import messages_of
from sft_core.data.reasoning import CLOSE_THINK, KNOWN, Markup, Parts, split
from sft_core.loaded.policy import Policy
from sft_core.loaded.queries import NoSolution
from sft_core.text import probes

NAME_THE_POLICY = "sft.load(…, policy=TOKENIZER), or sft serve-model --policy MODEL"
KEEP_SPECIAL_TOKENS = (
    "the policy ends its reasoning with a special token, which was dropped in decoding. Decode "
    "completions with skip_special_tokens=False or, under TRL, pass on all keyword arguments"
)

_SPECIAL = (
    r"(?:[<〈][|｜][\w▁/]{3,40}[|｜]?[>〉]|<\w{3,40}\|>|\[/?(?:INST|gMASK)\]|</?(?:s|user|assistant)>"
    r"|<(?:bos|eos|pad|sop|(?:start|end)_of_[a-z]{3,20})>)"
)
_OPENS_A_USER_TURN = re.compile(
    r"(?i:<[|｜]?(?:message_)?user(?:_token)?[|｜]?>)(?:<\|content_text\|>)?|\[INST\]"
    rf"|{_SPECIAL}user(?:{_SPECIAL}|\n)"
)
_IN_IDEFICS = re.compile(r"(?:^|(?<=>))User: ", re.MULTILINE)
_GIVES_THE_TURN = re.compile(
    rf"(?:{_SPECIAL}\s?){{0,3}}(?:\[/INST\]|{_SPECIAL}\n?(?:assistant|Assistant|model)\b"
    r"|(?i:<[|｜]?(?:message_)?(?:assistant|model|chatbot)(?:_token)?[|｜]?>))"
)
_A_TOOL_RESULT = re.compile(r"\s?<tool_response>")  # Qwen writes one as a user's turn.
_LEADING = re.compile(rf"(?:\s*{_SPECIAL})*")
_AT_THE_END = re.compile(rf"{_SPECIAL}\s*\Z")
_LONGEST_TOKEN = 64
_TURN_MARK = re.compile(r"<[|｜][\w▁/]{3,40}[|｜]>")

# What may be written around an answer, and is not one.
_WRAPPING = (
    rf"{_SPECIAL}|</?[a-z][\w:-]{{2,40}}\s?/?>|</?(?:[biup]|br|em) ?/?>|```\w{{0,20}}\n"
    r"|\\(?:begin|end)\{\w{1,20}\*?\}"
    r"|\\(?:boxed|fbox|framebox|mbox|text\w{0,6}|math\w{2,4}|left|right|q?quad|[lc]?dots"
    r"|displaystyle|d?frac|sqrt|underline|phantom|square)(?![a-z])"
    r"|(?:\b(?:so|thus|therefore|hence),? )?(?:\b(?:the|my) )?\b(?:final answer(?: is)?"
    r"|(?:answer|solution|result)(?: is\b|(?=\*{0,2}[:：])))|\bA:|答案[是为]?"
    r"|&(?:[a-z]{2,4}sp|zwn?j|#\w{1,7});"
    r"|[\u115f\u1160\u3164\uffa0]"  # Letters by their category, yet invisible.
)
_WRAPPING_OR_VALUE = re.compile(rf"{_WRAPPING}|(?P<value>[^\W_]|[∞∅])", re.IGNORECASE)
_A_SIGN_AS_ANSWER = re.compile(r"(?:\\boxed\{|<answer>) ?(?:[-+<=>≤≥≠×÷]|\\\{ ?\\\}|\[\]) ?[}<]")


def question_of(prompt: Any, policy: Policy | None = None) -> str:
    """The last user turn, of a list of messages or of a text that went through a chat template.
    Any other text is the question as it stands."""
    if not isinstance(prompt, str):
        asked = [turn["content"] for turn in _turns(prompt) if turn["role"] == "user"]
        return asked[-1] if asked else ""
    if turn := _last_user_turn(prompt, policy):
        return prompt[turn].strip()
    question = _without_trailing(_without_leading(prompt), policy)
    if len(marks := _TURN_MARK.findall(question)) > 1 and not policy:
        raise Unusable(
            f"the prompt has marks such as {marks[0]}, but no user turn that sft can find. Name "
            f"the policy: {NAME_THE_POLICY}"
        )
    return question


def solution_of(
    prompt: Any, completion: Any, policy: Policy | None = None, ids: Sequence[int] = ()
) -> str:
    """The text that the policy wrote, without the special tokens that end it, and with any
    reasoning between think tags. `ids` are the completion's tokens, if the job gives them."""
    markup = _markup_after(prompt, policy)
    if isinstance(completion, str):
        turns: list[Message] = [{"role": "assistant", "content": completion}]
    else:
        turns = _assistant_turns(completion or [])
    if not turns:
        raise NoSolution("the completion is empty")
    *earlier, last = turns
    if policy and markup and len(ids):
        last, markup = _as_generated(last, policy, markup, ids)
    if markup and "reasoning" in last:  # The trainer has taken it out of the text.
        markup = markup.but(starts_open=False)

    text = _without_trailing(last["content"], policy)
    parts = split(text, markup)
    if parts.state == "unknown":
        if text == last["content"]:
            raise Unusable(KEEP_SPECIAL_TOKENS)
        parts = Parts("", text, "absent")  # Its end token was kept.
    if not says_something(parts.answer):
        has_reasoning = parts.state != "absent" or "reasoning" in last
        lack = "no answer after its reasoning" if has_reasoning else "no solution"
        raise NoSolution(f"the completion has {lack}")
    if parts.state == "absent" or not text.endswith(CLOSE_THINK, 0, _start_of(parts.answer, text)):
        thought = "\n".join(filter(None, (last.get("reasoning"), parts.reasoning)))
        last = last | ({"reasoning": thought} if thought else {})
        text = text if parts.answer == text else _without_leading(parts.answer)
    texts = (with_think_tags(turn)["content"] for turn in (*earlier, last | {"content": text}))
    return "\n\n".join(filter(None, texts))


def says_something(answer: str) -> bool:
    """Whether it is more than white space, punctuation and an empty place for an answer."""
    pieces = _WRAPPING_OR_VALUE.finditer(answer)
    return any(piece["value"] for piece in pieces) or bool(_A_SIGN_AS_ANSWER.search(answer))


def completion_in(query: str, prompt: str) -> str:
    """What follows the prompt in OpenRLHF's `query`. That has been through the policy's tokenizer
    and back, which may change the prompt's white space, its Unicode form and its first token."""
    if query.startswith(prompt):
        return query[len(prompt) :]
    query, prompt = _without_leading(query), _without_leading(prompt)
    # One character at a time, since normalizing a run of accents takes quadratic time.
    wanted = "".join(normalize("NFD", each) for each in prompt if not each.isspace())
    matched = end = 0
    for found in re.finditer(r"\S", query):
        if not wanted.startswith(character := normalize("NFD", found[0]), matched):
            break
        matched, end = matched + len(character), found.end()
    if matched < len(wanted):
        raise Unusable(
            "the query does not start with its prompt. If the job cuts long prompts, raise its "
            "limit on their length, or leave those prompts out"
        )
    return query[end:].lstrip()


def _last_user_turn(prompt: str, policy: Policy | None) -> slice | None:
    before, after = policy.around_question if policy else ("", "")
    if before.strip() and after:
        opener, closer = re.compile(re.escape(before)), re.compile(re.escape(after))
        if turn := _last_between(opener, closer, prompt):
            return turn
    opener = _IN_IDEFICS if "<end_of_utterance>" in prompt else _OPENS_A_USER_TURN
    return _last_between(opener, _GIVES_THE_TURN, prompt)


def _last_between(opener: re.Pattern[str], closer: re.Pattern[str], prompt: str) -> slice | None:
    starts = (each.end() for each in opener.finditer(prompt))
    start = max((at for at in starts if not _A_TOOL_RESULT.match(prompt, at)), default=0)
    return slice(start, end.start()) if start and (end := closer.search(prompt, start)) else None


def _markup_after(prompt: Any, policy: Policy | None) -> Markup | None:
    """The policy's markup, and whether this prompt leaves a block of reasoning open."""
    if not isinstance(prompt, str):
        return policy.markup_after(_turns(prompt)) if policy else None
    own = policy.markup.but(starts_open=False) if policy else None
    turn = _last_user_turn(prompt, policy)
    begun = prompt[turn.stop :] if turn else ""  # A job may write the first words itself.
    for markup in filter(None, (own, *KNOWN)):
        is_begun = markup.opening in begun and split(begun, markup).state == "unfinished"
        if is_begun or markup.after(prompt).starts_open:
            return markup.but(starts_open=True)
    return own


def _as_generated(
    turn: Message, policy: Policy, markup: Markup, ids: Sequence[int]
) -> tuple[Message, Markup]:
    """TRL drops special tokens from a completion's text, and its parsers take reasoning that was
    cut off for an answer. The tokens show what the policy wrote."""
    whole, bare = (policy.decode(ids, skip_special_tokens=skips) for skips in (False, True))
    markup = markup.but(special_tokens=())
    parts = split(whole, markup)
    if parts.state == "unfinished" or (turn["content"] == bare and parts.answer != whole):
        return {"role": "assistant", "content": whole}, markup
    return turn, markup.but(starts_open=False)


def _assistant_turns(completion: Any) -> list[Message]:
    # With a call, a turn may be empty. Calls and their results are no part of a solution.
    called = {"tool_calls": probes.CALLED["tool_calls"]}
    turns = [
        turn | called if turn.get("role") == "assistant" else turn
        for turn in _checked(completion)
        if turn.get("role") != "tool"
    ]
    return [turn for turn in messages_of(turns) if turn["role"] == "assistant"]


def _turns(messages: Any) -> list[Message]:
    return messages_of(_checked(messages))


def _checked(messages: Any) -> list[dict[str, Any]]:
    if not (isinstance(messages, list | tuple) and all(isinstance(m, dict) for m in messages)):
        raise BadInput(f"This is neither text nor a list of messages: {excerpt(messages)}")
    return list(messages)


def _start_of(answer: str, text: str) -> int:
    """Where the white space before the answer starts, in the text that ends with it."""
    return len(text.removesuffix(answer).rstrip())


def _without_leading(text: str) -> str:
    return text[found.end() :] if (found := _LEADING.match(text)) else text


def _without_trailing(text: str, policy: Policy | None = None) -> str:
    """Only the end is searched each time, as a padded text may have thousands of tokens there."""
    end, own = len(text), policy.special_tokens if policy else ()
    while True:
        tail = text[max(end - _LONGEST_TOKEN, 0) : end]
        if found := _AT_THE_END.search(tail):
            end -= len(found[0])
        elif (trimmed := tail.rstrip()).endswith(own):
            end -= len(tail) - len(trimmed) + max(len(t) for t in own if trimmed.endswith(t))
        else:
            return text[:end]
