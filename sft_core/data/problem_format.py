"""The row format of problems: a question or a conversation, and what its grader needs."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from sft_core.base.errors import Unusable, listing
from sft_core.data.example import Message, exchange, question_hash, question_in
from sft_core.data.file_rows import group_of
from sft_core.data.formats.cells import Cells, as_text, plain_name
from sft_core.data.formats.conversations import read_conversation
from sft_core.data.formats.flat import read_alpaca, read_pair
from sft_core.data.pinning import Side
from sft_core.data.row_reader import Filter, group_text, refuse_media
from sft_core.data.source import Source, under
from sft_core.data.unit_tests import unit_tests_of

_ASKING = {
    "question": ("question", "problem"),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt",),
    "instruction": ("instruction",),
    "text": ("text",),
}
"""A row's prompt is in the first of these roles that it has."""
_GRADING = {"answer": ("answer",), "tests": ("tests", "test", "test_list")}
_CONTEXT = ("system", "history", "input", "tools", "functions")
_READERS = {"messages": read_conversation, "instruction": read_alpaca}


class ProblemPrompt(NamedTuple):
    """What a generator is asked."""

    text: str
    turns: str = ""
    """The conversation so far as JSON, unless it is just that text."""

    def messages(self, system: str = "", instruction: str = "") -> list[Message]:
        """A row's own system prompt takes the place of `system`."""
        if not self.turns:
            return exchange(self.text + instruction, "", system)[:-1]
        *earlier, last = turns = json.loads(self.turns)
        opening = [] if turns[0]["role"] == "system" else exchange("", "", system)[:-2]
        return [*opening, *earlier, last | {"content": last["content"] + instruction}]

    @property
    def transcript(self) -> str:
        """All of it as one text, for a judge or a verifier."""
        if not self.turns:
            return self.text
        return "\n\n".join(f"{it['role'].capitalize()}: {it['content']}" for it in self.messages())


class Problem(NamedTuple):
    question: str
    """In a conversation, all that the user says."""
    answer: str
    """It may be empty, unless it is what solutions are graded by."""
    side: str
    """That of its file. The split by hash comes later."""
    hash: int
    """Of the question, as in a `Row`."""
    group: int
    cells: str
    """The other columns that the recipe uses, as JSON."""
    turns: str = ""
    """As in a `ProblemPrompt`."""
    record: str = ""
    """For a function or a judge, all its columns as JSON."""
    tests: str = ""
    """For the grader of that name, its `UnitTests` as JSON."""

    @property
    def asked(self) -> ProblemPrompt:
        return ProblemPrompt(self.question, self.turns)


class ProblemFormat:
    """Each record is read by its own columns."""

    def __init__(self, source: Source) -> None:
        self._source, self._grader = source, source.graded_by or "answer"
        self._filter = Filter({plain_name(name): each for name, each in source.where.items()})
        used = map(plain_name, (*source.group_by, *source.kept_columns, *source.prompt_variables))
        self._others = [name for name in used if name not in ("question", "answer")]

    def is_header(self, found: Collection[str]) -> bool:
        return not self._lacking(self._columns(found))

    def read(
        self, side: Side, number: int, line: int, record: dict[str, Any]
    ) -> tuple[int, int, Problem]:
        self._filter.check(row := {plain_name(name): value for name, value in record.items()})
        if role := self._lacking(columns := self._columns(record)):
            key = under(self._source.section, f"data.columns.{role}")
            has = f"the columns are {listing(record)}"
            raise Unusable(f"there is no {role}: {has}, and {key} can name one")
        cells = Cells(row, {each: each for each in _CONTEXT} | columns, answer="None")
        (question, turns), answer = self._question(cells), self._answer(cells)
        group = self._group(row | {"question": question, "answer": answer})
        others = _as_json({name: row[name] for name in self._others if name in row})
        problem = Problem(question, answer, side, 0, group, others, turns)
        if self._grader == "tests":
            tests = unit_tests_of(cells.get("tests"), row.get("entry_point"))
            problem = problem._replace(tests=json.dumps(tests))
        elif self._grader in ("function", "judge"):
            roles = {role: row[columns[role]] for role in _GRADING if role in columns}
            problem = problem._replace(record=_as_json({"question": question} | roles | record))
        try:
            (question + answer + turns).encode()
        except UnicodeError:
            raise Unusable("the row holds a broken character, or bytes that are not text") from None
        return number, line, problem._replace(hash=question_hash(question))

    def _question(self, cells: Cells) -> ProblemPrompt:
        role = next(each for each in _ASKING if each in cells.columns)
        if role == "question" and self._grader == "answer":
            return ProblemPrompt(cells.text("question"))
        refuse_media(cells.by_column, set(cells.columns.values()))
        if role in ("question", "text") and not cells.get(role):
            raise Unusable(f"the {role} is empty")
        as_prompt = Cells(cells.by_column, {**cells.columns, "prompt": cells.columns[role]}, "None")
        example = _READERS.get(role, read_pair)(as_prompt)
        turns = example.messages[:-1]  # The last answer is what a generator writes anew.
        if example.tools or any("tool_calls" in each or each["role"] == "tool" for each in turns):
            raise Unusable("the row has tools, which a generator cannot be given")
        if turns[-1]["role"] != "user":
            raise Unusable("the conversation does not end with a user's turn")
        text = question_in({}, turns, is_verdict=False) if len(turns) > 1 else turns[0]["content"]
        return ProblemPrompt(text, json.dumps(turns, ensure_ascii=False) if len(turns) > 1 else "")

    def _answer(self, cells: Cells) -> str:
        is_needed = self._grader == "answer"
        if not is_needed and isinstance(cells.peek("answer"), list | dict):
            return ""
        # GSM8K gives its working, then ####, then the answer.
        answer = cells.text("answer", required=is_needed).rpartition("####")[2].strip()
        if is_needed and not answer:
            raise Unusable("the answer is empty")
        return answer

    def _group(self, row: dict[str, Any]) -> int:
        if not self._source.group_by:
            return group_of(row["question"])
        values = [as_text(row.get(plain_name(name)), "group") for name in self._source.group_by]
        if not (group := group_text(values)):
            raise Unusable("the column of data.group_by is empty")
        return group_of(group)

    def _columns(self, found: Collection[str]) -> dict[str, str]:
        present, named = set(map(plain_name, found)), self._source.columns
        asking = {role: usual for role, usual in _ASKING.items() if role in named} or _ASKING
        wanted = {
            role: (plain_name(named[role]),) if role in named else usual
            for role, usual in (asking | _GRADING).items()
        }
        return {role: n for role, names in wanted.items() for n in names[::-1] if n in present}

    def _lacking(self, columns: Collection[str]) -> str | None:
        if _ASKING.keys().isdisjoint(columns):
            return "question"
        return self._grader if self._grader in _GRADING and self._grader not in columns else None


def _as_json(cells: dict[str, Any]) -> str:
    return json.dumps(cells, default=str)
