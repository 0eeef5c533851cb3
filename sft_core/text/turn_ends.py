"""Finds the token that ends an assistant's answer, tool call or verdict (a Yes or No answer)."""

import json
import re

from sft_core.data.example import Message
from sft_core.text import probes
from sft_core.text.chat_template import ChatTemplate, Tools
from sft_core.text.dialect import Dialect
from sft_core.text.profile import Profile


class TurnEnds:
    def __init__(self, template: ChatTemplate, dialect: Dialect, profile: Profile) -> None:
        def after(word: str, *turns: Message, tools: Tools = None) -> str:
            """What the template writes from `word` to the next turn's text, or to the end."""
            text = dialect.probe(template, *turns, tools=tools)
            return text.rpartition(word)[2].partition(probes.QUESTION)[0] if word in text else ""

        eos = profile.named_tokens["eos_token"]
        declared = (eos, *profile.stop_tokens)
        self._trailer = after(probes.ANSWER, probes.ANSWERED)
        self._closer = _earliest(profile.added_tokens, self._trailer)
        # A base model may not know its template's closer, which the export then adds to its stops.
        # GLM's template closes no turn: the model stops by opening the next.
        self.of_answer = (
            _earliest(declared, self._trailer)
            or self._closer
            or _earliest(declared, after(probes.ANSWER, probes.ANSWERED, probes.ASKED))
            or eos
        )
        self.of_verdict = self._closer or eos

        known, tools = (*declared, self.of_answer), probes.TOOLS
        call = after(probes.ARGUMENT, probes.CALLED, tools=tools)
        closing = [token for token in profile.special_tokens if call.rstrip().endswith(token)]
        self.of_call = (
            _earliest(known, call)
            or _earliest(known, after(probes.ARGUMENT, probes.CALLED, probes.RETURNED, tools=tools))
            or _earliest(tuple(closing), call)
            or self.of_answer
        )
        self._stop = re.compile("|".join(map(re.escape, {*known, self.of_call})))

    def finished(self, written: str, turn: Message) -> str:
        """The turn that the template wrote, up to and including one token that stops the model."""
        # With data.allow_control_tokens, the first of them may be the row's own text.
        own = len(self._stop.findall(json.dumps(turn, ensure_ascii=False)))
        if stops := list(self._stop.finditer(written))[own:]:
            return written[: stops[0].end()]
        end = self.of_call if "tool_calls" in turn else self.of_answer
        return written.removesuffix(self._trailer) + end

    def finished_verdict(self, written: str) -> str:
        """The verdict, up to the template's closing token. Only its first word is ever read, so
        the model's stop tokens are ignored, and cannot change the ids that a verifier trains on."""
        if self._closer and self._closer in written:
            return written.rpartition(self._closer)[0] + self._closer
        return written.removesuffix(self._trailer) + self.of_verdict

    def after_first_stop(self, text: str, start: int, end: int) -> int:
        """The position just after the first stop token in `text[start:end]`, or else `end`."""
        stop = self._stop.search(text, start, end)
        return stop.end() if stop else end


def _earliest(tokens: tuple[str, ...], text: str) -> str:
    found = [token for token in tokens if token.strip() and token in text]
    return min(found, key=lambda token: (text.index(token), -len(token)), default="")
