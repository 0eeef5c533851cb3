"""The problems of a source with `sample`, or of `validation.reasoning`, as Parquet.

The questions are also in a file of their own, so that a corrected answer samples nothing again.
"""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from sft_core.base.errors import BadInput, Unusable, file_listing, listing
from sft_core.data.download import READER_LIBRARIES, data_version
from sft_core.data.example import question_hash, stable_hash
from sft_core.data.file_rows import group_of
from sft_core.data.formats.cells import Cells, DottedColumns, as_text, plain_name
from sft_core.data.parsers import read_records
from sft_core.data.pinning import Side, fetch
from sft_core.data.row_reader import FILTERED, Filter, group_text
from sft_core.data.row_stats import FileStats, ProblemStats, RowCounter
from sft_core.data.source import Source, errors_under, under
from sft_core.data.tables import SetAside, TableWriter, count_rows, read_blocks
from sft_core.store import Work

# JOINED: Reading problems: a question, and the answer to grade against. `validation.reasoning`
# JOINED: has some, and so has a source with `sample`.

_DEFAULT_COLUMNS = {"question": ("question", "problem"), "answer": ("answer",)}


class ReadProblem(NamedTuple):
    place: SetAside
    """Where it is in the files, should it have to be set aside."""
    side: Side
    question: str
    answer: str
    cells: dict[str, Any]
    """All its columns, by their plain names."""


class ProblemReader:
    """Yields the usable problems of a source. The others go to `counter`."""

    def __init__(self, source: Source, output: Path) -> None:
        self._source, self._output = source, output
        names = (*source.columns.values(), *source.where, *source.group_by, *source.kept_columns)
        self._dotted = DottedColumns(names)
        self._filter = Filter({plain_name(name): each for name, each in source.where.items()})
        self.names: list[str] = []
        self._files: list[FileStats] = []
        self.counter = RowCounter(output, self.names)

    @property
    def stats(self) -> ProblemStats:
        return self.counter.stats(ProblemStats, files=self._files)

    def __iter__(self) -> Iterator[ReadProblem]:
        source = self._source
        for index, (name, path, side) in enumerate(fetch(source.pins, self._output)):
            self.names.append(name)
            self._files.append(FileStats(name=name, rows=0, section=source.section))
            records = read_records(
                path,
                name,
                source.format,
                source.encoding,
                self._is_header,
                records=source.records,
                sheet=source.sheet,
            )
            for number, (line, record) in enumerate(records, start=1):
                place = SetAside(index, number, line, "")
                try:
                    yield ReadProblem(place, side, *self._problem(record))
                except Unusable as reason:
                    if str(reason) == FILTERED:
                        self.counter.count("filtered", place)
                        continue
                    self.counter.reject(place, str(reason))
                self._files[-1] = self._files[-1].but(rows=self._files[-1].rows + 1)

    def _problem(self, record: dict[str, Any] | Unusable) -> tuple[str, str, dict[str, Any]]:
        if isinstance(record, Unusable):
            raise record
        record = self._dotted.added_to(record)
        self._filter.check(row := {plain_name(name): value for name, value in record.items()})
        columns = self._columns(record)
        for role in _DEFAULT_COLUMNS:
            if role not in columns:
                key = under(self._source.section, f"data.columns.{role}")
                has = f"the columns are {listing(record)}"
                raise Unusable(f"there is no {role}: {has}, and {key} can name one")
        cells = Cells(row, columns)
        # GSM8K gives its working, then ####, then the answer.
        question, answer = cells.text("question"), cells.text("answer").rpartition("####")[2]
        if not answer.strip():
            raise Unusable("the answer is empty")
        try:
            (question + answer).encode()
        except UnicodeError:
            raise Unusable("the row holds a broken character, or bytes that are not text") from None
        return question, answer.strip(), row

    def _is_header(self, found: Collection[str]) -> bool:
        return len(self._columns([*found, *self._dotted.possible_in(found)])) == 2

    def _columns(self, found: Collection[str]) -> dict[str, str]:
        present, named = set(map(plain_name, found)), self._source.columns
        wanted = {
            role: (plain_name(named[role]),) if role in named else usual
            for role, usual in _DEFAULT_COLUMNS.items()
        }
        return {role: n for role, names in wanted.items() for n in names[::-1] if n in present}


PROBLEMS, QUESTIONS = "problems.parquet", "questions.parquet"
QUESTION_LIST = "questions.json"
_ALL = "all.parquet"


class Problem(NamedTuple):
    question: str
    answer: str
    side: str
    """That of its file. The split by hash comes later."""
    hash: int
    """Of the question, as in a `Row`."""
    group: int
    cells: str
    """The other columns that the recipe uses, as JSON."""


_TYPES = ("string", "string", "string", "uint64", "uint64", "string")
_SCHEMA = pa.schema(zip(Problem._fields, _TYPES, strict=True))


def problem_table_work(source: Source, max_problems: int | None) -> Work:
    settings = source.but(max_rows=max_problems)
    return Work("questions", data_version(*READER_LIBRARIES), _read, settings)


def problems_work(source: Source) -> Work:
    """Reads the problems of `validation.reasoning`, and lists their questions as JSON too."""
    return Work("problems", data_version(*READER_LIBRARIES), _read_to_score, source)


def read_problem_table(file: Path) -> Iterator[Problem]:
    for _, block in read_blocks(file):
        yield from map(Problem._make, zip(*block.to_pydict().values(), strict=True))


def read_questions(file: Path) -> Iterator[str]:
    return (each for _, block in read_blocks(file) for each in block["question"].to_pylist())


def copy_problems(file: Path, output: Path, is_kept: NDArray[np.bool_]) -> None:
    with (
        TableWriter(output / PROBLEMS, _SCHEMA) as problems,
        TableWriter(output / QUESTIONS, pa.schema({"question": "string"})) as questions,
    ):
        for places, block in read_blocks(file):
            problems.extend(kept := block.filter(is_kept[places]))
            questions.extend(kept)


def _read(source: Source, output: Path) -> ProblemStats:
    distinct, stats = _read_distinct(source, output)
    kept = distinct.sort_values("hash")[: source.max_rows]  # Unrelated to the split's hash.
    return stats.but(problems=_keep(kept.index, output))


def _read_to_score(source: Source, output: Path) -> ProblemStats:
    distinct, stats = _read_distinct(source, output)
    side = source.side_to_score(has_holdout=bool((distinct.side == "holdout").any()))
    questions = pd.read_parquet(output / _ALL).question[distinct.index[distinct.side == side]]
    kept = questions.sort_values(key=lambda each: each.map(stable_hash))[: source.max_rows]
    (output / QUESTION_LIST).write_text(json.dumps(kept.tolist()))
    return stats.but(problems=_keep(kept.index, output))


def _read_distinct(source: Source, output: Path) -> tuple[pd.DataFrame, ProblemStats]:
    """Writes every problem to `_ALL`, and gives each question once, indexed by its place there."""
    reader, keys = ProblemReader(source, output), []
    with reader.counter as counter, errors_under(source.section):
        with TableWriter(output / _ALL, _SCHEMA) as writer:
            for read in reader:
                try:
                    writer.add(problem := _as_problem(source, read))
                except Unusable as reason:
                    counter.reject(read.place, str(reason))
                else:
                    keys.append((*read.place[:3], question_hash(problem.answer)))
        table = pd.read_parquet(output / _ALL, columns=["side", "hash", "group"])
        places = np.array(keys, np.uint64).reshape(-1, 4)
        has_conflict = pd.Series(places[:, 3]).groupby(table.hash).transform("nunique") > 1
        for file, row, line, _ in places[has_conflict].tolist():
            place = SetAside(file, row, line, "the same question also appears with another answer")
            counter.reject(place, place.reason)
        if not keys and not counter.total("rejected"):
            passing = " that pass data.where" * bool(source.where)
            files = file_listing(reader.names)
            raise BadInput(f"data.path: there are no problems{passing} in {files}.")

    # A question that is in both splits is held out, as `holdout` sorts first.
    distinct = table[~has_conflict].sort_values("side", kind="stable").drop_duplicates("hash")
    return distinct, reader.stats.but(repeats=int((~has_conflict).sum()) - len(distinct))


def _keep(places: pd.Index, output: Path) -> int:
    copy_problems(output / _ALL, output, np.isin(np.arange(count_rows(output / _ALL)), places))
    (output / _ALL).unlink()
    return len(places)


def _as_problem(source: Source, read: ReadProblem) -> Problem:
    cells = read.cells | {"question": read.question, "answer": read.answer}
    group = read.question
    if source.group_by:
        values = [as_text(cells.get(plain_name(name)), "group") for name in source.group_by]
        if not (group := group_text(values)):
            raise Unusable("the column of data.group_by is empty")
    used = map(plain_name, (*source.group_by, *source.kept_columns, *source.prompt_variables))
    others = {
        name: cells[name] for name in used if name in cells and name not in Problem._fields[:2]
    }
    hashes = question_hash(read.question), group_of(group)
    return Problem(read.question, read.answer, read.side, *hashes, json.dumps(others, default=str))
