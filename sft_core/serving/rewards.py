"""Rewards for an RL job. Each is the verifier's `score`, or 0 for a completion that has no solution
or breaks a stated limit. Whatever else keeps a completion from being judged is an error."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from sft_core.base.errors import BadInput, Unusable
from sft_core.data.example import Example
from sft_core.data.file_rows import body_of, group_of
from sft_core.data.formats.cells import plain_name
from sft_core.data.parsers.records import MAX_ROW_CHARACTERS, TOO_LARGE
from sft_core.data.row_reader import RowReader
from sft_core.data.source import Source
from sft_core.data.steps import split_steps
from sft_core.objectives import objective_of
from sft_core.objectives.base import Prediction
from sft_core.serving.locate import Located
from sft_core.serving.policy import (
    KEEP_SPECIAL_TOKENS,
    NAME_THE_POLICY,
    Policy,
    completion_in,
    question_of,
    solution_of,
)
from sft_core.serving.queries import Asked, Forfeit, NoSolution, Query, rejected
from sft_core.text.profile import Profile
from sft_core.text.rendering import ControlTokens, OverLong

log = logging.getLogger(__name__)

_ROLES = ("question", "solution", "label")
_MOST_WARNINGS = 20
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_UNKNOWN_POLICY = (
    "These prompts do not show the policy's chat template. If that opens a block of reasoning, a "
    f"completion that never closes it will pass for an answer. Name the policy: {NAME_THE_POLICY}."
)


class Rewarder:
    def __init__(self, located: Located, source: Source) -> None:
        """`source` has the model's settings for reading a row."""
        model, objective = located.model, objective_of(located.model)
        if not objective.reward:
            raise BadInput(f"Only a verifier gives rewards, and {located.tag} is not one.")
        self._reward, self._judges_steps = objective.reward, objective.judges_steps
        self._reading = source.steps
        prompts = objective.ready_made(model.form, model.recipe.data)
        # A frame leaves no place for other variables.
        variables = () if prompts and prompts.frame else source.prompt_variables
        self._extras = [name for name in variables if name not in _ROLES]
        own = source.but(columns={}, prompt_variables=variables)
        self._reader = RowReader(own, "the row", [*_ROLES, *self._extras])
        profile = Profile.read(model.tokenizer.path)
        self._control = ControlTokens(profile, profile.named_tokens["eos_token"])
        self._max_length = located.now.data.max_length
        self._warned: set[str] = set()
        self._warn_once = cache(log.warning)

    def of_completions(
        self,
        questions: Sequence[Any],
        completions: Sequence[Any],
        columns: Mapping[str, Any],
        policy: Policy | None,
    ) -> Iterator[Asked]:
        """As TRL gives them. `columns` has a list for each other variable of the template, and
        perhaps TRL's `completion_ids`, and the `prompts` if those are not the questions."""
        if not all(_is_list(each) for each in (questions, completions)):
            raise BadInput("prompts and completions should be lists, with an item for each sample.")
        if (count := len(questions)) != len(completions):
            raise BadInput(f"There are {count} prompts, but {len(completions)} completions.")
        by_name = {
            plain_name(name): list(values)
            for name, values in columns.items()
            if _is_list(values) and len(values) == count
        }
        for name in self._extras:
            if plain_name(name) not in by_name:
                raise BadInput(f"data.prompt_template uses `{name}`. Give it for each completion.")
        prompts = by_name.get("prompts", list(questions))
        ids = by_name.get("completion_ids", [()] * count)
        if not policy and not all(isinstance(each, str) for each in prompts):
            self._warn_once(_UNKNOWN_POLICY)
        for at, (question, completion) in enumerate(zip(questions, completions, strict=True)):
            extras = {name: by_name[plain_name(name)][at] for name in self._extras}
            yield self._query(at, question, prompts[at], completion, extras, policy, ids[at])

    def of_queries(
        self,
        queries: Sequence[str],
        prompts: Sequence[str],
        labels: Sequence[Any],
        policy: Policy | None,
        plain_text: bool,
    ) -> Iterator[Asked]:
        """As OpenRLHF gives them or, with `plain_text`, without the chat template and special
        tokens. A label fills the prompt template's third variable, if it has one."""
        if len(self._extras) > 1 or (self._extras and len(labels) != len(queries)):
            raise BadInput(
                f"data.prompt_template also uses {', '.join(self._extras)}. A request can give one "
                "such variable, in `labels`."
            )
        if plain_text and not policy:
            self._warn_once(_UNKNOWN_POLICY)
        elif plain_text and policy and policy.markup.vanishes:
            raise _refusal(0, KEEP_SPECIAL_TOKENS)
        for at, (query, prompt) in enumerate(zip(queries, prompts, strict=True)):
            if len(query) > MAX_ROW_CHARACTERS:
                yield rejected(OverLong(TOO_LARGE))
                continue
            try:
                completion = completion_in(query, prompt)
            except Unusable as reason:
                raise _refusal(at, reason) from None
            extras = dict.fromkeys(self._extras, labels[at]) if self._extras else {}
            given = [{"role": "user", "content": prompt}] if plain_text and policy else prompt
            yield self._query(at, prompt, given, completion, extras, policy)

    def of_beams(
        self, questions: Sequence[str], outputs: Sequence[Sequence[Any]]
    ) -> list[tuple[int, Asked]]:
        """Each solution's number of steps, and its query. It may be unfinished, or a list."""
        reading = self._reading
        if not (reading and self._judges_steps):
            raise BadInput("Only a model with objective: steps can score steps.")
        is_nested = _is_list(outputs) and all(map(_is_list, outputs))
        if not (_is_list(questions) and is_nested and len(questions) == len(outputs)):
            raise BadInput("outputs should have a list of solutions for each of the questions.")
        if self._extras:
            raise BadInput(f"data.prompt_template uses `{self._extras[0]}`, so call `predict`.")
        asked: list[tuple[int, Asked]] = []
        for question, own in zip(questions, outputs, strict=True):
            for output in own:
                steps = output
                if isinstance(output, str):
                    steps = split_steps(self._control.without_ending(output), reading.separator)
                if not _is_list(steps):
                    raise _refusal(len(asked), "it is neither a text nor a list of steps")
                asked.append((len(steps), self._of_steps(len(asked), question, list(steps))))
        return asked

    def step_scores(self, beams: Sequence[int], found: Sequence[Prediction]) -> list[list[float]]:
        """`beams` have that many steps. Where a reward would be 0, each of them scores 0."""
        self.rewards(found)
        return [
            it.get("step_scores", [0.0] * count) for count, it in zip(beams, found, strict=True)
        ]

    def rewards(self, predictions: Sequence[Prediction]) -> list[float]:
        """Never None, with which TRL would not count a bad completion against the policy."""
        reasons = {
            at: each["rejected"] for at, each in enumerate(predictions) if "rejected" in each
        }
        for at, reason in reasons.items():
            if not isinstance(predictions[at], Forfeit):
                raise _refusal(at, reason)
        for reason in reasons.values():
            kind = re.split(r"[:\n]", reason)[0]
            if kind not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(kind)
                log.warning("A completion gets a reward of 0, as will any like it: %s", reason)
        return [0.0 if "rejected" in each else self._reward(each) for each in predictions]

    def _query(
        self,
        place: int,
        question: Any,
        prompt: Any,
        completion: Any,
        extras: dict[str, Any],
        policy: Policy | None,
        ids: Sequence[int] = (),
    ) -> Asked:
        try:
            if not (question := question_of(question, policy)).strip():
                raise Unusable("its prompt has no question")
            solution = self._checked(solution_of(prompt, completion, policy, ids))
            return self._read({"question": question, "solution": solution} | extras)
        except Unusable as reason:
            return _forfeit(place, reason)

    def _of_steps(self, place: int, question: str, steps: list[str]) -> Asked:
        try:
            if not steps:
                raise NoSolution("the solution has no step yet")
            self._checked("".join(map(str, steps)))
            return self._read({"question": question, "solution": steps})
        except Unusable as reason:
            return _forfeit(place, reason)

    def _read(self, row: dict[str, Any]) -> Query:
        example = self._reader.read(self._reader.kept(row), answer="No")
        self._check_for_forgery(example)
        return Query(body_of(example), group_of(example.group), self._max_length)

    def _checked(self, solution: str) -> str:
        if len(solution) > MAX_ROW_CHARACTERS:
            raise OverLong(TOO_LARGE)
        if _HALF_A_CHARACTER.search(solution):
            raise NoSolution("the completion holds a broken character")
        return solution

    def _check_for_forgery(self, example: Example) -> None:
        """Even with `data.allow_control_tokens`: a policy would learn to write its own verdict."""
        if token := self._control.first_in(example.fields["solution"]):
            raise NoSolution(f"the completion holds a control token of the verifier: {token}")


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | Mapping)


def _forfeit(place: int, reason: Unusable) -> Prediction:
    """Raises unless the fault is the completion's own."""
    if isinstance(reason, NoSolution | OverLong):
        return rejected(reason)
    raise _refusal(place, reason) from None


def _refusal(place: int, reason: object) -> BadInput:
    return BadInput(f"Completion {place + 1} cannot be judged: {reason}.")
