"""Where an assistant's turn ends: at the first token that would stop the model."""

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
            """What stands between that word and the next turn's text, or the end."""
            text = dialect.probe(template, *turns, tools=tools)
            return text.rpartition(word)[2].partition(probes.QUESTION)[0] if word in text else ""

        eos = profile.named_tokens["eos_token"]
        declared = (eos, *profile.stop_tokens)
        self._trailer = after(probes.ANSWER, probes.ANSWERED)
        self._closer = _first(profile.added_tokens, self._trailer)
        # A base model may not know its template's closer, which the export then adds to its stops.
        # GLM's template closes no turn: the model stops by opening the next.
        self.of_answer = (
            _first(declared, self._trailer)
            or self._closer
            or _first(declared, after(probes.ANSWER, probes.ANSWERED, probes.ASKED))
            or eos
        )
        self.of_verdict = self._closer or eos

        known, tools = (*declared, self.of_answer), probes.TOOLS
        call = after(probes.ARGUMENT, probes.CALLED, tools=tools)
        closing = [token for token in profile.special_tokens if call.rstrip().endswith(token)]
        self.of_call = (
            _first(known, call)
            or _first(known, after(probes.ARGUMENT, probes.CALLED, probes.RETURNED, tools=tools))
            or _first(tuple(closing), call)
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
        """Only a verdict's first word is ever read. So it ends at the first token that the template
        puts after it, and a model's list of stop tokens has no say in a verifier's ids."""
        if self._closer and self._closer in written:
            return written.rpartition(self._closer)[0] + self._closer
        return written.removesuffix(self._trailer) + self.of_verdict

    def first_in(self, text: str, start: int, end: int) -> int:
        """The place just after the first stop token in that stretch, or else its end."""
        stop = self._stop.search(text, start, end)
        return stop.end() if stop else end


def _first(tokens: tuple[str, ...], text: str) -> str:
    found = [token for token in tokens if token.strip() and token in text]
    return min(found, key=lambda token: (text.index(token), -len(token)), default="")
