"""The problems of `validation.reasoning`: a question, and the answer to grade against."""

import json
from collections.abc import Collection
from pathlib import Path

from sft_core.base.errors import BadInput, Unusable, listing
from sft_core.data.download import READER_LIBRARIES, data_version
from sft_core.data.example import stable_hash
from sft_core.data.formats.cells import Cells, plain_name
from sft_core.data.ledger import Ledger
from sft_core.data.nesting import DottedColumns
from sft_core.data.pinning import fetch
from sft_core.data.readers import read_records
from sft_core.data.source import Source, errors_under
from sft_core.data.tables import SetAside
from sft_core.store import Figures, Work

_DEFAULT_COLUMNS = {"question": ("question", "problem"), "answer": ("answer",)}


def problems_work(source: Source) -> Work:
    return Work("problems", data_version(*READER_LIBRARIES), read_problems, source)


def read_problems(source: Source, output: Path) -> Figures:
    with errors_under(source.section):
        return _read_problems(source, output)


def _read_problems(source: Source, output: Path) -> Figures:
    dotted = DottedColumns(source.columns.values())
    names: list[str] = []
    files, by_side = [], {"train": dict[str, str](), "holdout": dict[str, str]()}

    def is_header(found: Collection[str]) -> bool:
        return len(_columns(source, [*found, *dotted.possible_in(found)])) == len(_DEFAULT_COLUMNS)

    with Ledger(output, names) as ledger:
        for index, (name, path, side) in enumerate(fetch(source.pins, output)):
            names.append(name)
            records = read_records(
                path,
                name,
                source.format,
                source.encoding,
                is_header,
                records=source.records,
                sheet=source.sheet,
            )
            number = 0
            for number, (line, record) in enumerate(records, start=1):
                try:
                    question, answer = _problem(source, dotted, record)
                    by_side[side][question] = answer
                except Unusable as reason:
                    ledger.reject(SetAside(index, number, line, ""), str(reason))
            files.append({"name": name, "rows": number})
    answers = by_side[source.side_to_score(has_holdout=bool(by_side["holdout"]))]
    if not answers and not ledger.figures["reasons"]:
        raise BadInput(f"validation.reasoning: there are no problems in {', '.join(names)}.")
    questions = sorted(answers, key=stable_hash)[: source.max_rows]
    (output / "questions.json").write_text(json.dumps(questions))
    (output / "answers.json").write_text(json.dumps([answers[each] for each in questions]))
    return ledger.figures | {"files": files, "problems": len(questions)}


def _problem(source: Source, dotted: DottedColumns, record: dict | Unusable) -> tuple[str, str]:
    if isinstance(record, Unusable):
        raise record
    columns = _columns(source, record := dotted.added_to(record))
    for role in _DEFAULT_COLUMNS.keys() - columns:
        raise Unusable(
            f"there is no {role}: the columns are {listing(record)}, "
            f"and validation.reasoning.columns.{role} can name one"
        )
    cells = Cells({plain_name(name): value for name, value in record.items()}, columns)
    # GSM8K gives its working, then ####, then the answer.
    return cells.text("question"), cells.text("answer").rpartition("####")[2].strip()


def _columns(source: Source, found: Collection[str]) -> dict[str, str]:
    present = set(map(plain_name, found))
    wanted = _DEFAULT_COLUMNS | {role: (plain_name(name),) for role, name in source.columns.items()}
    return {role: name for role, names in wanted.items() for name in names[::-1] if name in present}
