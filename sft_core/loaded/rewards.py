"""Rewards for an RL job: a verifier's `score`, or 0 for a completion that it cannot judge."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sft_core.base.errors import BadInput, Unusable
from sft_core.data.example import Example
from sft_core.data.formats.cells import plain_name
from sft_core.data.reading import body_of, group_of
from sft_core.data.row_reader import RowReader
from sft_core.data.source import Source
from sft_core.loaded.locating import Located
from sft_core.loaded.policy_text import completion_in, question_of, solution_of
from sft_core.loaded.queries import Asked, Prediction, Query, rejected
from sft_core.text.control_tokens import ControlTokens
from sft_core.text.profile import Profile

log = logging.getLogger(__name__)

_ROLES = ("question", "solution", "label")
_MOST_WARNINGS = 20


class Rewarder:
    def __init__(self, located: Located, source: Source) -> None:
        """`source` has the model's settings for reading a row."""
        model = located.model
        if not model.form.is_verifier:
            raise BadInput(f"Only a verifier gives rewards, and {located.tag} is not one.")
        # A frame leaves no place for other variables.
        variables = () if model.form.frame else source.prompt_variables
        self._extras = [name for name in variables if name not in _ROLES]
        own = source.but(columns={}, prompt_variables=variables)
        self._reader = RowReader(own, "the row", [*_ROLES, *self._extras])
        profile = Profile.read(model.tokenizer.path)
        self._control = ControlTokens(profile, profile.named_tokens["eos_token"])
        self._max_length = located.now.data.max_length
        self._warned: set[str] = set()

    def of_completions(
        self, prompts: Sequence[Any], completions: Sequence[Any], columns: Mapping[str, Any]
    ) -> Iterator[Asked]:
        """As TRL gives them. `columns` has a list for each other variable of the template."""
        if isinstance(prompts, str) or isinstance(completions, str):
            raise BadInput("prompts and completions should be lists, with an item for each sample.")
        if len(prompts) != len(completions):
            raise BadInput(f"There are {len(prompts)} prompts, but {len(completions)} completions.")
        by_name = {plain_name(name): values for name, values in columns.items()}
        for name in self._extras:
            if len(by_name.get(plain_name(name), ())) != len(prompts):
                raise BadInput(f"data.prompt_template uses `{name}`. Give it for each completion.")
        for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            extras = {name: by_name[plain_name(name)][index] for name in self._extras}
            yield self._query(prompt, completion, extras)

    def of_queries(
        self, queries: Sequence[str], prompts: Sequence[str], labels: Sequence[Any]
    ) -> Iterator[Asked]:
        """As OpenRLHF gives them. A label fills the template's third variable, if it has one."""
        if len(self._extras) > 1 or (self._extras and len(labels) != len(queries)):
            raise BadInput(
                f"data.prompt_template also uses {', '.join(self._extras)}. A request can give one "
                "such variable, in `labels`."
            )
        for index, (query, prompt) in enumerate(zip(queries, prompts, strict=True)):
            try:
                completion = completion_in(query, prompt)
            except Unusable as reason:
                yield rejected(reason)
            else:
                extras = dict.fromkeys(self._extras, labels[index]) if self._extras else {}
                yield self._query(prompt, completion, extras)

    def rewards(self, predictions: Sequence[Prediction]) -> list[float]:
        """Never None, with which TRL would not count a bad completion against the policy."""
        for reason in filter(None, (each.get("rejected") for each in predictions)):
            kind = re.split(r"[:\n]", reason)[0]
            if kind not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(kind)
                log.warning("A completion gets a reward of 0, as will any like it: %s", reason)
        return [each.get("score", 0.0) for each in predictions]

    def _query(self, prompt: Any, completion: Any, extras: dict[str, Any]) -> Asked:
        try:
            row = {"question": question_of(prompt), "solution": solution_of(prompt, completion)}
            example = self._reader.read(self._reader.kept(row | extras), answer="No")
            self._check_for_forgery(example)
            return Query(body_of(example), group_of(example.group), self._max_length)
        except Unusable as reason:
            return rejected(reason)

    def _check_for_forgery(self, example: Example) -> None:
        """Even with `data.allow_control_tokens`: a policy would learn to write its own verdict."""
        if token := self._control.first_in(example.fields["solution"]):
            raise Unusable(f"the completion holds a control token of the verifier: {token}")
