"""`--rows FILE`: each scored row as its source has it, with its scores."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from sft_core.base.errors import BadInput
from sft_core.config.recipe import Request, resolve
from sft_core.config.settings import Recipe
from sft_core.data.file_rows import FileRows
from sft_core.data.pinning import list_files
from sft_core.data.source import RowTable
from sft_core.data.tables import NO_LABEL
from sft_core.evaluation.paired import ScoreTables
from sft_core.pipeline.destinations import Destination

_ENDINGS = (".jsonl", ".csv")
# A spreadsheet takes a cell that starts with such a sign for a formula, unless it is a number.
_FORMULA = re.compile(r"\s*(?![-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*\Z)[-+=@－＋＝＠]", re.ASCII)


def check_destination(file: Path, recipe: Recipe, request: Request) -> None:
    """Called before any scoring. The rows file would pass for data, so it must not lie among it,
    nor among the recipe's own data, which the options of the `request` may have replaced."""
    if file.suffix.lower() not in _ENDINGS:
        raise BadInput(f"--rows writes JSON lines or CSV, so {file} should end in .jsonl or .csv.")
    if not file.expanduser().parent.is_dir():
        raise BadInput(f"--rows: there is no folder {file.parent} to write {file.name} in.")
    recipes = [recipe]
    with suppress(BadInput):  # The recipe may be incomplete without the options.
        recipes.append(resolve(Request(recipe=request.recipe)).recipe)
    Destination(file, "--rows").check(recipes)


def write_rows(file: Path, table: RowTable, scores: ScoreTables) -> None:
    """Rows keep the source's order."""
    keys = pd.read_parquet(table.rows.path, columns=["id", "source", "row", "copies"])
    keys = keys[keys.id.isin(scores.ours.index)]
    by_place = {(it.source, it.row): (it.id, it.copies) for it in keys.itertuples()}
    tables = zip(("", "reference_"), (scores.ours, *scores.references.values()), strict=False)
    by_id = {prefix: each.to_dict("index") for prefix, each in tables}
    rows = []
    for source, number, record in _records(table):
        if (source, number) in by_place:
            key, copies = by_place[source, number]
            own = by_id[""][key]
            row = {"file": table.files[source], "row": number, "copies": copies}
            row |= {"group": f"g{own['group']:016x}"}  # As a number, a spreadsheet would round it.
            row |= {"label": own["label"]} if own["label"] != NO_LABEL else {}
            for prefix, each in by_id.items():
                found = scores.objective.row_fields(each[key])
                found |= {name: each[key][name] for name in ("loss", "tokens", "trained_on")}
                row |= {prefix + name: value for name, value in found.items()}
            for name, value in record.items():
                row[_free(name, row, record)] = value
            rows.append(row)
    Destination(file, "--rows").write(_as_text(rows, file))


def _free(column: str, row: dict[str, Any], record: dict[str, Any]) -> str:
    name = column
    while name in row or (name != column and name in record):
        name = f"source_{name}"
    return name


def _records(table: RowTable) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each record of the table's files, after its file's index and its number."""
    with TemporaryDirectory() as scratch:
        files = (
            (source, file)
            for source in table.source.members
            for file in list_files(source.pins, Path(scratch))
        )
        for index, (source, file) in enumerate(files):
            with file.local_copy() as path:
                rows, read = FileRows(source, file.at(path), index), dict[int, Any]()
                rows.on_record = read.__setitem__
                for row in rows:
                    yield index, row.row, read.pop(row.row, {})


def _as_text(rows: list[dict[str, Any]], file: Path) -> str:
    def as_json(value: Any) -> str:
        without_nan = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
        return json.dumps(without_nan, ensure_ascii=False)

    def as_cell(value: Any) -> Any:
        value = as_json(value) if isinstance(value, list | dict) else value
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    if file.suffix.lower() == ".jsonl":
        return "".join(as_json(row) + "\n" for row in rows)
    cells = [{as_cell(name): as_cell(value) for name, value in row.items()} for row in rows]
    return pd.DataFrame(cells, dtype=object).to_csv(index=False, lineterminator="\r\n")
