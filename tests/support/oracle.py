"""What a row should train under a template, by transformers' `apply_chat_template` alone.

It shares no code with the renderer. A template may want reasoning under one of several keys, its
arguments as text or its texts as parts, so each form is tried, and one of them must bear us out.
"""

import json
import re
from itertools import product
from unittest.mock import patch

from sft_core.text.chat_template import TODAY

_THINKING = ("reasoning_content", "thinking", "reasoning", "tags")


class _Clock:
    now = staticmethod(lambda: TODAY)


class Oracle:
    def __init__(self, tokenizer, stops, row):
        self.tokenizer, self.stops, self.row = tokenizer, stops, row
        self.answers = [i for i, turn in enumerate(row["messages"]) if turn["role"] == "assistant"]

    def forms(self):
        """Those in which the template takes the row, and writes all that it holds."""
        said = json.dumps(self.row["messages"])
        choices = product(
            _THINKING if "reasoning_content" in said else _THINKING[:1],
            (False, True) if "tool_calls" in said else (False,),
            (None, "") if "tool_calls" in said else (None,),
            (False, True),
        )
        forms = ([_in_form(turn, *form) for turn in self.row["messages"]] for form in choices)
        return (form for form in forms if self._is_whole(form))

    def render(self, messages, **options):
        options = {"tokenize": False, "tools": self.row.get("tools")} | options
        with patch("transformers.utils.chat_template_utils.datetime", _Clock):
            return self.tokenizer.apply_chat_template(messages, **options)

    def faults(self, form, turns):
        """`turns` has our prompt and our trained text for each of the assistant's turns."""
        if len(turns) != len(self.answers):
            return [f"{len(turns)} turns are trained"]
        return [
            fault
            for index, (prompt, trained) in zip(self.answers, turns, strict=True)
            for fault in self._faults(form, index, prompt, trained)
        ]

    def has_no_room(self, form):
        """Whether a generation prompt leaves the model no way to write what the template does."""
        for index in self.answers:
            turn, whole = self.row["messages"][index], self.render(form[: index + 1])
            prompt = self.render(form[:index], add_generation_prompt=True).rstrip()
            if "reasoning_content" in turn and prompt.endswith(("</think>", "<channel|>")):
                return True
            if prompt.endswith(self.stops) and not whole.startswith(prompt):
                return True
        return False

    def restores_reasoning(self, turns):
        """R1's template deletes all reasoning. The row's is trained all the same, in think tags."""
        rows = self.row["messages"]
        form, expected = [_in_form(turn, "tags", False, None, False) for turn in rows], []
        for index in self.answers:
            prompt = self.render(form[:index], add_generation_prompt=True)
            text = form[index]["content"] + self.stops[0]
            is_open = prompt.endswith("<think>\n")
            expected.append((prompt, text.removeprefix("<think>\n") if is_open else text))
        return "</think>" in self.tokenizer.chat_template and turns == expected

    def _is_whole(self, form):
        try:
            wholes = [self.render(form[: index + 1]) for index in self.answers]
        except Exception:
            return False
        turns = self.row["messages"]
        own = (_pieces(turns[index]) for index in self.answers)
        others = [turn["content"] for turn in turns if turn["role"] != "assistant"]
        others += [tool["function"]["description"] for tool in self.row.get("tools", ())]
        source = re.sub(r"(?s){#.*?#}", "", self.tokenizer.chat_template)
        shows_tags = "think>" not in source and re.search("thinking|reasoning_content", source)
        return (
            all(each in whole for pieces, whole in zip(own, wholes, strict=True) for each in pieces)
            and all(each in wholes[-1] for each in others)
            and not any("{'" in whole or (shows_tags and "<think>" in whole) for whole in wholes)
        )

    def _faults(self, form, index, prompt, trained):
        turn, whole = self.row["messages"][index], self.render(form[: index + 1])
        if prompt != self.render(form[:index], add_generation_prompt=True):
            yield "the prompt is not the generation prompt"
        if whole.startswith(prompt):
            if trained != (expected := self._until_stop(whole[len(prompt) :], form, index)):
                yield f"{trained!r} is trained, and the template writes {expected!r}"
        else:
            # The prompt wins. The model closes any block that it opens, and writes the turn.
            rest = re.sub(r"^\s*</think>\s*", "", trained)
            at = whole.rfind(rest[: rest.find(_pieces(turn)[0]) + len(_pieces(turn)[0])])
            if at < 0 or rest != self._until_stop(whole[at:], form, index):
                yield f"{trained!r} is not how {whole[-200:]!r} ends"
            elif not (before := re.sub(r"(\s*</?think>)*\s*$", "", whole[:at])[-12:]):
                yield "nothing comes before the turn"
            elif before not in prompt[-80:]:
                yield f"{before!r} is neither in the prompt nor trained"
        yield from _think_faults(turn, prompt, trained)
        if "endgeneration" in self.tokenizer.chat_template:
            yield from self._marker_faults(form[: index + 1], turn, prompt, trained)

    def _until_stop(self, text, form, index):
        """With no stop in the turn, the model stops by opening the one that follows."""
        stop = re.compile("|".join(map(re.escape, self.stops)))
        if found := stop.search(text):
            return text[: found.end()]
        role = "tool" if "tool_calls" in form[index] else "user"
        longer = self.render([*form[: index + 1], {"role": role, "content": "More."}])
        found = stop.findall(longer[: longer.rindex("More.")])
        return text + "".join(found[-1:])

    def _marker_faults(self, messages, turn, prompt, trained):
        """All that TRL's authors marked is trained, but for what inference puts in the prompt."""
        options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        found = self.render(messages, **options)
        runs = re.finditer("1+", "".join(map(str, found["assistant_masks"])))
        texts = (self.tokenizer.decode(found["input_ids"][run.start() : run.end()]) for run in runs)
        marked = "".join(texts)
        first = marked.rfind(_pieces(turn)[0])
        ours = trained[trained.find(_pieces(turn)[0]) :]
        if first < 0 or not (marked[first:].startswith(ours) or ours.startswith(marked[first:])):
            yield f"{trained!r} is trained, and {marked!r} is marked"


def _pieces(turn):
    calls = [json.loads(call["function"]["arguments"]) for call in turn.get("tool_calls", ())]
    said = [turn.get("reasoning_content"), turn["content"], *(call["city"] for call in calls)]
    return list(filter(None, said))


def _think_faults(turn, prompt, trained):
    opening = re.search(r"(<think>\s*)?(</think>\s*)?$", prompt)[0]
    text = opening + trained
    if text.count("<think>") > 1 or text.count("</think>") > 1:
        yield f"two think blocks: {text!r}"
    if "think>" in text:
        thought, closed, answer = text.partition("</think>")
        reasoning = turn.get("reasoning_content", "")
        if not closed or re.sub(r"^\s*<think>", "", thought).strip() != reasoning:
            yield f"the think block does not hold just the reasoning: {text!r}"
        if not all(each in answer for each in _pieces(turn) if each != reasoning):
            yield f"the answer is not after the think block: {text!r}"


def _in_form(turn, thinking, arguments_as_text, no_content, as_parts):
    turn = dict(turn)
    if thought := turn.pop("reasoning_content", None):
        tagged = {"content": f"<think>\n{thought}\n</think>\n\n{turn['content'] or ''}"}
        turn |= tagged if thinking == "tags" else {thinking: thought}
    if "tool_calls" in turn and not arguments_as_text:
        turn["tool_calls"] = [
            call | {"function": (f := call["function"]) | {"arguments": json.loads(f["arguments"])}}
            for call in turn["tool_calls"]
        ]
    turn["content"] = turn["content"] or no_content
    if as_parts and turn["content"] is not None:
        turn["content"] = [{"type": "text", "text": turn["content"]}]
    return turn
