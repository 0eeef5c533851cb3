"""Problems: questions with the answers to grade against, read from a source into Parquet.

`validation.reasoning` has some, and so has a source with `sample`. The questions are also in a file
of their own, so that a corrected answer samples nothing again.
"""

import json
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from sft_core.base.errors import BadInput, Unusable, file_listing, listing
from sft_core.data.download import READER_LIBRARIES, data_version
from sft_core.data.example import question_hash, stable_hash
from sft_core.data.file_rows import FileRows, group_of
from sft_core.data.formats.cells import Cells, as_text, plain_name
from sft_core.data.pinning import Side, fetch
from sft_core.data.row_reader import Filter, Filtered, group_text
from sft_core.data.row_stats import FileStats, ProblemStats, RowCounter
from sft_core.data.source import Source, errors_under, under
from sft_core.data.tables import SetAside, TableWriter, count_rows, read_blocks, tuples_in
from sft_core.store import Work

_USUAL_COLUMNS = {"question": ("question", "problem"), "answer": ("answer",)}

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
        yield from map(Problem._make, tuples_in(block))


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
    names: list[str] = []
    with RowCounter(output, names) as counter, errors_under(source.section):
        files, keys = _write_all(source, output, names, counter)
        table = pd.read_parquet(output / _ALL, columns=["side", "hash", "group"])
        has_conflict = pd.Series(keys[:, 3]).groupby(table.hash).transform("nunique") > 1
        for file, row, line, _ in keys[has_conflict].tolist():
            place = SetAside(file, row, line, "the same question also appears with another answer")
            counter.reject(place, place.reason)
        if not any(file.rows for file in files):
            passing = " that pass data.where" * bool(source.where)
            raise BadInput(f"data.path: there are no problems{passing} in {file_listing(names)}.")

    # A question that is in both splits is held out, as `holdout` sorts first.
    distinct = table[~has_conflict].sort_values("side", kind="stable").drop_duplicates("hash")
    repeats = int((~has_conflict).sum()) - len(distinct)
    return distinct, counter.stats(ProblemStats, files=files, repeats=repeats)


def _write_all(
    source: Source, output: Path, names: list[str], counter: RowCounter
) -> tuple[list[FileStats], NDArray[np.uint64]]:
    """Gives the files' stats, and for each problem its file, row, line and its answer's hash.
    Each file's name is added to `names` before it is read."""
    row_format, files, keys = _ProblemFormat(source), [], []
    with TableWriter(output / _ALL, _SCHEMA) as writer:
        for index, pinned in enumerate(fetch(source.pins, output)):
            file, before = FileRows(source, pinned, index), writer.count + counter.total("rejected")
            names.append(file.name)
            for row in file.read_as(row_format.is_header, partial(row_format.read, file.side)):
                if not isinstance(row, SetAside):
                    number, line, problem = row
                    writer.add(problem)
                    keys.append((index, number, line, question_hash(problem.answer)))
                elif row.cause is Filtered:
                    counter.count("filtered", row)
                else:
                    counter.reject(row, row.reason)
            rows = writer.count + counter.total("rejected") - before
            files.append(FileStats(name=file.name, rows=rows, section=source.section))
    return files, np.array(keys, np.uint64).reshape(-1, 4)


def _keep(places: pd.Index, output: Path) -> int:
    copy_problems(output / _ALL, output, np.isin(np.arange(count_rows(output / _ALL)), places))
    (output / _ALL).unlink()
    return len(places)


class _ProblemFormat:
    """The row format of problems. Each record is read by its own columns."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._filter = Filter({plain_name(name): each for name, each in source.where.items()})
        used = map(plain_name, (*source.group_by, *source.kept_columns, *source.prompt_variables))
        self._others = [name for name in used if name not in _USUAL_COLUMNS]

    def is_header(self, found: Collection[str]) -> bool:
        return self._columns(found).keys() == _USUAL_COLUMNS.keys()

    def read(
        self, side: Side, number: int, line: int, record: dict[str, Any]
    ) -> tuple[int, int, Problem]:
        self._filter.check(row := {plain_name(name): value for name, value in record.items()})
        question, answer = self._texts(record, row)
        group = self._group(row | {"question": question, "answer": answer})
        others = json.dumps({name: row[name] for name in self._others if name in row}, default=str)
        return number, line, Problem(question, answer, side, question_hash(question), group, others)

    def _texts(self, record: dict[str, Any], row: dict[str, Any]) -> tuple[str, str]:
        columns = self._columns(record)
        for role in _USUAL_COLUMNS:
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
        return question, answer.strip()

    def _group(self, row: dict[str, Any]) -> int:
        if not self._source.group_by:
            return group_of(row["question"])
        values = [as_text(row.get(plain_name(name)), "group") for name in self._source.group_by]
        if not (group := group_text(values)):
            raise Unusable("the column of data.group_by is empty")
        return group_of(group)

    def _columns(self, found: Collection[str]) -> dict[str, str]:
        present, named = set(map(plain_name, found)), self._source.columns
        wanted = {
            role: (plain_name(named[role]),) if role in named else usual
            for role, usual in _USUAL_COLUMNS.items()
        }
        return {role: n for role, names in wanted.items() for n in names[::-1] if n in present}
