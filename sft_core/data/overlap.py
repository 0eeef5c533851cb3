"""The rows that ask a question of a named set or a reasoning problem, or a rewording of one."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from sft_core.base.frozen import Frozen
from sft_core.data.download import data_version
from sft_core.data.questions import among, question_of
from sft_core.data.similarity import Benchmark, Text
from sft_core.data.source import RowTable
from sft_core.data.tables import both_sides, read_blocks, read_rows, rows_in
from sft_core.store import Figures, Output, Part, Work
from sft_core.store.outputs import same_but_for_rows
from sft_core.store.runs import Overlap

FOUND = "found.npy"
"""The hashes of the rows' questions that were found."""
LISTING = "overlap.jsonl"

_CHECKED, _REWORDED, _MATCHES = "checked.npy", "reworded.parquet", "matches.parquet"
_MATCH_TYPES = {"question": "uint64", "set": "str", "index": "int64"}
_PREFIX = "validation."  # Keeps a set's name apart from the work's other arguments.


def overlap_work(table: RowTable, measured: Mapping[str, Part]) -> Work:
    """`measured` has each set's rows, or a JSON list of questions, by name."""
    inputs = {"rows": table.rows} | {_PREFIX + name: part for name, part in measured.items()}
    version, how = data_version("pyarrow", "pandas"), {"files": table.files}
    return Work("overlap", version, overlap, Frozen(), inputs, how, builds_on=same_but_for_rows)


def overlap(
    _settings: Frozen,
    output: Path,
    rows: Path,
    files: Sequence[str],
    earlier: Sequence[Path],
    **measured: Path,
) -> Figures:
    sets = {name.removeprefix(_PREFIX): _questions(path) for name, path in sorted(measured.items())}
    tables = both_sides(rows)
    hashes = np.concatenate(
        [pd.read_parquet(each, columns=["question"]).question for each in tables]
    )
    distinct, firsts = np.unique(hashes, return_index=True)
    matches, is_new = [], np.ones(len(distinct), bool)
    for folder in earlier:
        is_known = is_new & np.isin(distinct, np.load(folder / _CHECKED), assume_unique=True)
        known = pd.read_parquet(folder / _REWORDED)
        matches.append(known[known.question.isin(distinct[is_known])])
        is_new &= ~is_known
    wanted = np.isin(np.arange(len(hashes)), firsts[is_new])
    new = pd.DataFrame(
        _matches(sets, _where(tables, wanted)), columns=list(_MATCH_TYPES), dtype=object
    )
    reworded = pd.concat([*matches, new.astype(_MATCH_TYPES)]).sort_values(list(_MATCH_TYPES))
    found = pd.concat([reworded, _same(sets, tables, hashes)]).drop_duplicates()
    found = found.sort_values(list(_MATCH_TYPES))

    reworded.to_parquet(output / _REWORDED, index=False)
    found.to_parquet(output / _MATCHES, index=False)
    np.save(output / _CHECKED, distinct)
    np.save(output / FOUND, found.question.unique())
    _list(output / LISTING, found, _where(tables, np.isin(hashes, found.question)), sets, files)
    return {"questions": {name: len(questions) for name, questions in sets.items()}}


def overlaps_with(found: Output, training_rows: Path) -> Iterator[Overlap]:
    matches = pd.read_parquet(found.folder / _MATCHES)
    trained = pd.read_parquet(training_rows, columns=["question"]).question
    for name, questions in found.figures["questions"].items():
        own = matches[matches["set"] == name]
        yield Overlap(
            name=name,
            questions=questions,
            in_data=own["index"].nunique(),
            in_training=own["index"][own.question.isin(trained)].nunique(),
            training_rows=trained.isin(own.question).sum(),
        )


def _questions(path: Path) -> list[str]:
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    return list({row.question: question_of(row.body) for row in read_rows(path)}.values())


def _where(tables: Sequence[Path], wanted: np.ndarray) -> Iterator[pa.Table]:
    if wanted.any():
        yield from (block.filter(wanted[places]) for places, block in read_blocks(*tables))


def _same(
    sets: Mapping[str, list[str]], tables: Sequence[Path], hashes: np.ndarray
) -> pd.DataFrame:
    theirs, ours = among(tables, (each for questions in sets.values() for each in questions))
    places = [(name, index) for name, questions in sets.items() for index in range(len(questions))]
    measured = pd.DataFrame(places, columns=["set", "index"]).assign(same=ours)
    rows = pd.DataFrame({"question": hashes, "same": theirs})[np.isin(theirs, ours)]
    return rows.drop_duplicates().merge(measured)[list(_MATCH_TYPES)].astype(_MATCH_TYPES)


def _matches(
    sets: Mapping[str, list[str]], blocks: Iterator[pa.Table]
) -> Iterator[tuple[int, str, int]]:
    benchmarks = {name: Benchmark(questions) for name, questions in sets.items()}
    for block in blocks:
        for question, body in zip(
            *block.select(["question", "body"]).to_pydict().values(), strict=True
        ):
            text = Text(question_of(body))
            for name, benchmark in benchmarks.items():
                yield from ((question, name, index) for index in benchmark.asked_in(text))


def _list(
    file: Path,
    found: pd.DataFrame,
    blocks: Iterator[pa.Table],
    sets: Mapping[str, list[str]],
    files: Sequence[str],
) -> None:
    """Write each such row beside the first question that it matches, for people to read."""
    first = {question: (name, index) for question, name, index in found[::-1].itertuples(False)}
    with file.open("w", encoding="utf-8", errors="backslashreplace") as listing:
        for row in (row for block in blocks for row in rows_in(block)):
            name, index = first[row.question]
            entry = {"file": files[row.source], "row": row.row, "question": question_of(row.body)}
            entry |= {"set": name, "its_question": sets[name][index]}
            listing.write(json.dumps(entry, ensure_ascii=False) + "\n")
