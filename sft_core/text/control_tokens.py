"""Tokens that structure a conversation, and so have no place in a row's own text."""

import json
import re

from sft_core.base.errors import Unusable
from sft_core.data.example import Example, Message
from sft_core.data.reasoning import CLOSE_THINK, OPEN_THINK
from sft_core.text.profile import Profile

# Data that was made for, or by, another model often ends with that model's token.
_OTHER_ENDINGS = (
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>",
    "<eos>", "</s>", "<｜end▁of▁sentence｜>",
)  # fmt: skip


class ControlTokens:
    def __init__(self, profile: Profile, end_token: str) -> None:
        # R1's <｜User｜> and Qwen's <tool_response> mark turns, yet are not flagged as special.
        in_template = [t for t in profile.added_tokens if t in (profile.chat_template or "")]
        tokens = {*profile.special_tokens, *in_template} - {OPEN_THINK, CLOSE_THINK}
        longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        self._endings = (end_token, profile.named_tokens["eos_token"], *_OTHER_ENDINGS)

    def without_ending(self, response: str) -> str:
        while (trimmed := response.rstrip()).endswith(self._endings):
            ending = next(ending for ending in self._endings if trimmed.endswith(ending))
            if ending == "</s>" and "<s>" in trimmed[1:]:
                break  # HTML's strikethrough
            response = trimmed.removesuffix(ending)
        return response

    def first_in(self, text: str) -> str | None:
        return found[0] if (found := self._pattern.search(text)) else None

    def check_absent(self, example: Example, messages: list[Message], choices: list[str]) -> None:
        texts = [message["content"] for message in messages] + choices
        structures = [message for message in messages if len(message) > 2] + (example.tools or [])
        structures += [example.template_options] if example.template_options else []
        for text in (*texts, json.dumps(structures, ensure_ascii=False) if structures else ""):
            if found := self.first_in(text):
                raise Unusable(
                    f"the text holds a control token: {found} "
                    "(data.allow_control_tokens lets it through)"
                )
