"""Tables of problems: questions, with what it takes to grade their solutions.

`validation.reasoning` has some, and so has a source with `sample`. The questions are also in a file
of their own, so that a corrected answer samples nothing again.
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from sft_core.base.errors import BadInput, file_listing
from sft_core.config.settings.data import SampleSettings
from sft_core.data.download import READER_LIBRARIES, data_version
from sft_core.data.example import question_hash, stable_hash
from sft_core.data.file_rows import FileRows
from sft_core.data.pinning import fetch
from sft_core.data.problem_format import Problem, ProblemFormat, ProblemPrompt
from sft_core.data.row_reader import Filtered
from sft_core.data.row_stats import FileStats, ProblemStats, RowCounter
from sft_core.data.source import Source, errors_under
from sft_core.data.tables import SetAside, TableWriter, count_rows, read_blocks, tuples_in
from sft_core.store import Work

PROBLEMS, QUESTIONS = "problems.parquet", "questions.parquet"
QUESTION_LIST = "questions.json"
_ALL = "all.parquet"


_TYPES = ("string", "string", "string", "uint64", "uint64", "string", "string", "string", "string")
_SCHEMA = pa.schema(zip(Problem._fields, _TYPES, strict=True))
QUESTION_SCHEMA = pa.schema({"question": "string", "turns": "string"})


def problem_table_work(source: Source, settings: SampleSettings) -> Work:
    kind = None if settings.grader_kind == "answer" else settings.grader_kind
    own = source.but(max_rows=settings.max_problems, graded_by=kind, pairs=None, steps=None)
    return Work("questions", data_version(*READER_LIBRARIES), _read, own)


def problems_work(source: Source) -> Work:
    """Reads the problems of `validation.reasoning`, and lists their questions as JSON too."""
    return Work("problems", data_version(*READER_LIBRARIES), _read_to_score, source)


def read_problem_table(file: Path) -> Iterator[Problem]:
    for _, block in read_blocks(file):
        yield from map(Problem._make, tuples_in(block))


def read_questions(file: Path) -> Iterator[ProblemPrompt]:
    return (ProblemPrompt(*each) for _, block in read_blocks(file) for each in tuples_in(block))


def copy_problems(file: Path, output: Path, is_kept: NDArray[np.bool_]) -> None:
    with (
        TableWriter(output / PROBLEMS, _SCHEMA) as problems,
        TableWriter(output / QUESTIONS, QUESTION_SCHEMA) as questions,
    ):
        for places, block in read_blocks(file):
            problems.extend(kept := block.filter(is_kept[places]))
            questions.extend(kept)


def _read(source: Source, output: Path) -> ProblemStats:
    distinct, stats = _read_distinct(source, output)
    kept = distinct.sort_values(["hash", "prompt"])[
        : source.max_rows
    ]  # Unrelated to the split's hash.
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
        table["prompt"] = keys[:, 3]
        other = "other tests" if source.graded_by == "tests" else "another answer"
        has_conflict = pd.Series(keys[:, 4]).groupby(table.prompt).transform("nunique") > 1
        for file, row, line, *_ in keys[has_conflict].tolist():
            place = SetAside(file, row, line, f"the same question also appears with {other}")
            counter.reject(place, place.reason)
        if not any(file.rows for file in files):
            passing = " that pass data.where" * bool(source.where)
            raise BadInput(f"data.path: there are no problems{passing} in {file_listing(names)}.")

    # A question that is in both splits is held out, as `holdout` sorts first.
    distinct = table[~has_conflict].sort_values("side", kind="stable").drop_duplicates("prompt")
    repeats = int((~has_conflict).sum()) - len(distinct)
    return distinct, counter.stats(ProblemStats, files=files, repeats=repeats)


def _write_all(
    source: Source, output: Path, names: list[str], counter: RowCounter
) -> tuple[list[FileStats], NDArray[np.uint64]]:
    """Gives the files' stats, and for each problem its file, row and line, and hashes of its prompt
    and of its answer. Each file's name is added to `names` before it is read."""
    row_format, files, keys = ProblemFormat(source), [], []
    with TableWriter(output / _ALL, _SCHEMA) as writer:
        for index, pinned in enumerate(fetch(source.pins, output)):
            file, before = FileRows(source, pinned, index), writer.count + counter.total("rejected")
            names.append(file.name)
            for row in file.read_as(row_format.is_header, partial(row_format.read, file.side)):
                if not isinstance(row, SetAside):
                    number, line, problem = row
                    writer.add(problem)
                    prompt = question_hash(problem.turns or problem.question)
                    reference = question_hash(problem.tests or problem.answer)
                    keys.append((index, number, line, prompt, reference))
                elif row.cause is Filtered:
                    counter.count("filtered", row)
                else:
                    counter.reject(row, row.reason)
            rows = writer.count + counter.total("rejected") - before
            files.append(FileStats(name=file.name, rows=rows, section=source.section))
    return files, np.array(keys, np.uint64).reshape(-1, 5)


def _keep(places: pd.Index, output: Path) -> int:
    copy_problems(output / _ALL, output, np.isin(np.arange(count_rows(output / _ALL)), places))
    (output / _ALL).unlink()
    return len(places)
