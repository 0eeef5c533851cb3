"""The question and the solution in what an RL job sends, which is written for its policy.

The policy's tokenizer is not known here, so its special tokens are told by their shape. The tests
hold that to every chat template that TRL ships.
"""

import re
from typing import Any
from unicodedata import normalize

from sft_core.base.errors import BadInput, Unusable, excerpt
from sft_core.data.example import Message, with_think_tags
from sft_core.data.formats.turns import messages_of
from sft_core.text.thinking import CLOSE_THINK, OPEN_THINK, is_open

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


def question_of(prompt: Any) -> str:
    """The last user turn, of a list of messages or of a text that went through a chat template.
    Any other text is the question as it stands."""
    if not isinstance(prompt, str):
        asked = [turn["content"] for turn in _turns(prompt) if turn["role"] == "user"]
        return asked[-1] if asked else ""
    opener = _IN_IDEFICS if "<end_of_utterance>" in prompt else _OPENS_A_USER_TURN
    starts = (each.end() for each in opener.finditer(prompt))
    start = max((at for at in starts if not _A_TOOL_RESULT.match(prompt, at)), default=0)
    if start and (end := _GIVES_THE_TURN.search(prompt, start)):
        return prompt[start : end.start()].strip()
    return _without_trailing(_without_leading(prompt))


def solution_of(prompt: Any, completion: Any) -> str:
    """The text that the policy wrote, without the special tokens that end it."""
    if isinstance(completion, str):
        text = answer = _without_trailing(completion)
    else:
        turns = [turn for turn in _turns(completion or []) if turn["role"] == "assistant"]
        answer = _without_trailing(turns[-1]["content"]) if turns else ""
        texts = (with_think_tags(turn)["content"] for turn in turns)
        text = _without_trailing("\n\n".join(filter(None, texts)))
    if not answer.strip():
        raise Unusable("the completion is empty")
    _, closed, after = text.rpartition(CLOSE_THINK)
    began_inside = isinstance(prompt, str) and is_open(prompt)
    if OPEN_THINK in after or not after.strip() or (began_inside and not closed):
        raise Unusable("the completion has no answer after its think block")
    return text


def completion_in(query: str, prompt: str) -> str:
    """What follows the prompt in OpenRLHF's `query`. That has been through the policy's tokenizer
    and back, which may change the prompt's white space, its Unicode form and its first token."""
    if query.startswith(prompt):
        return query[len(prompt) :]
    query, prompt = (normalize("NFC", _without_leading(each)) for each in (query, prompt))
    wanted, end = "".join(prompt.split()), 0
    for character, found in zip(wanted, re.finditer(r"\S", query), strict=False):
        end = found.end() if found[0] == character else len(query)
    if "".join(query[:end].split()) != wanted:
        raise Unusable("the query does not start with its prompt")
    return query[end:].lstrip()


def _turns(messages: Any) -> list[Message]:
    if not (isinstance(messages, list | tuple) and all(isinstance(m, dict) for m in messages)):
        raise BadInput(f"This is neither text nor a list of messages: {excerpt(messages)}")
    return messages_of(list(messages))


def _without_leading(text: str) -> str:
    return text[found.end() :] if (found := _LEADING.match(text)) else text


def _without_trailing(text: str) -> str:
    """Only the end is searched each time, as a padded text may have thousands of tokens there."""
    end = len(text)
    while found := _AT_THE_END.search(text, max(end - _LONGEST_TOKEN, 0), end):
        end = found.start()
    return text[:end]
