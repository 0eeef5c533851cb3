"""`Policy`, the model that an RL job trains, and the question and solution in what the job sends.

Where the policy is not known, its special tokens are told by their shape. The tests hold that to
every chat template that TRL ships.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from os import PathLike, fspath
from os.path import commonprefix
from typing import Any, Self
from unicodedata import normalize

from tokenizers import Tokenizer

from sft_core.base.errors import BadInput, Unusable, excerpt
from sft_core.base.locations import made_absolute
from sft_core.config.recipe import start_folder
from sft_core.data.example import Message, with_think_tags
from sft_core.data.formats.conversations import messages_of
from sft_core.data.reasoning import CLOSE_THINK, KNOWN, CompletionParts, Markup, split
from sft_core.host.child import call_in_child
from sft_core.model.files import fetch_files, pin_files, pretrained_tokenizer
from sft_core.serving.queries import NoSolution
from sft_core.text import chat_template
from sft_core.text.chat_template import ChatTemplate, Dialect, markup_of
from sft_core.text.profile import Profile

_KEY = "policy"
_TOKENIZER_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")


class Policy:
    def __init__(
        self, profile: Profile, decode: Callable[..., str], options: Mapping[str, Any]
    ) -> None:
        """`options` are the variables that the job gives to the chat template."""
        self.decode = decode
        self.special_tokens = tuple(filter(str.strip, profile.special_tokens))
        self.markup = markup_of(profile, options)
        self.around_question = "", ""
        """What the template writes before and after every user turn."""
        self._template = None
        if profile.chat_template:
            self._template = ChatTemplate(profile, "the policy", options)
            self._dialect = Dialect.of(self._template)
            self.around_question = self._around_question()

    @classmethod
    def named(cls, tokenizer: Any, options: Mapping[str, Any] | None) -> Self | None:
        """The policy that a caller has named, if it has."""
        if not isinstance(options, Mapping | None):
            raise BadInput(f"The policy's options should be a JSON object: {excerpt(options)}")
        if tokenizer is None and options:
            raise BadInput("The options of the policy's chat template need the policy too.")
        return None if tokenizer is None else cls.of(tokenizer, options)

    @classmethod
    def of(cls, tokenizer: Any, options: Mapping[str, Any] | None = None) -> Self:
        """From a tokenizer or processor of transformers, or a model's folder or Hub id."""
        if isinstance(tokenizer, str | PathLike):
            name = made_absolute(fspath(tokenizer), start_folder())
            profile, tokenizer = call_in_child(f"{__name__}:fetch", name)
        elif hasattr(inner := getattr(tokenizer, "tokenizer", tokenizer), "added_tokens_decoder"):
            profile = Profile.of(inner, None)
            if isinstance(template := tokenizer.chat_template, str):  # A processor has its own.
                profile = profile.but(chat_template=template)
            tokenizer = inner
        else:
            raise BadInput(f"policy should be a tokenizer or a model's name: {excerpt(tokenizer)}")
        try:
            return cls(profile, tokenizer.decode, options or {})
        except Unusable as reason:
            raise BadInput(f"The policy's chat template cannot be used: {reason}") from None

    def markup_after(self, messages: Sequence[Message]) -> Markup:
        """A system turn may switch reasoning on or off, so each prompt is rendered."""
        prompt = self._prompt(messages)
        return self.markup.after(prompt) if prompt else self.markup

    def _prompt(self, messages: Sequence[Message]) -> str:
        if not self._template:
            return ""
        try:
            turns = list(map(self._dialect.adapt, messages))
            return self._template.render(turns, add_generation_prompt=True)
        except Unusable:
            return ""

    def _around_question(self) -> tuple[str, str]:
        system = {"role": "system", "content": chat_template.ANSWER}
        histories: tuple[list[Message], ...] = (
            [],
            [system],
            [chat_template.ASKED, chat_template.ANSWERED],
        )
        prompts = (self._prompt([*history, chat_template.ASKED]) for history in histories)
        parts = [
            each.rpartition(chat_template.QUESTION)
            for each in prompts
            if chat_template.QUESTION in each
        ]
        if len(parts) > 1 and parts[1][0].rstrip().endswith(chat_template.ANSWER):
            del parts[1]  # This template puts the system turn inside the user's.
        answered = (
            self._dialect.probe(self._template, chat_template.ANSWERED) if self._template else ""
        )
        before = commonprefix([each[0][::-1] for each in parts])[::-1]
        after = commonprefix(
            [*(each[2] for each in parts), answered.partition(chat_template.QUESTION)[2]]
        )
        return before.strip(" "), after.rstrip()


def trainer_in(arguments: Mapping[str, Any]) -> Any:
    """The TRL trainer that passed these to a reward function, if one did. TRL passes no tokenizer,
    but its `log_metric` is a method of the trainer."""
    trainer = getattr(arguments.get("log_metric"), "__self__", None)
    return trainer if hasattr(trainer, "processing_class") else None


def fetch(name: str) -> tuple[Profile, Tokenizer]:
    """For a child process, since it configures the Hub's client and imports transformers."""
    pin = pin_files(_KEY, name, None, "tokenizer_config.json")
    folder = fetch_files(_KEY, pin, _TOKENIZER_FILES)
    tokenizer = pretrained_tokenizer(_KEY, name, folder, trust_remote_code=False)
    return Profile.of(tokenizer, None), tokenizer.backend_tokenizer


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
        parts = CompletionParts("", text, "absent")  # Its end token was kept.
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
    called = {"tool_calls": chat_template.CALLED["tool_calls"]}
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
