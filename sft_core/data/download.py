"""The download step: reads every pinned file of a source, and stores its rows as Parquet."""

from functools import partial
from pathlib import Path

from sft_core.base.digests import source_version
from sft_core.base.errors import BadInput, file_listing
from sft_core.data.columns import COLUMNS, KeptColumns
from sft_core.data.ledger import Ledger
from sft_core.data.readers.records import UNFINISHED
from sft_core.data.reading import files_of
from sft_core.data.row_reader import FILTERED
from sft_core.data.source import Source
from sft_core.data.tables import HOLDOUT, SetAside, TableWriter, count_rows, read_rows
from sft_core.store import Figures, Part, Work

READER_LIBRARIES = ("pyarrow", "datasets", "pydantic")


def data_version(*libraries: str) -> str:
    """A step's version, for its cache key: a hash of this package and the libraries' versions."""
    return source_version(("data/**/*.py",), libraries)


def download_work(source: Source, step: str = "download") -> Work:
    return Work(step, data_version(*READER_LIBRARIES), download, source)


def named_set_work(source: Source, rows: Part) -> Work:
    """Makes the rows of a set in `validation.sets` look like held-out rows."""
    return Work("set", data_version("pyarrow"), _without_repeats, source, {"rows": rows})


def download(source: Source, output: Path) -> Figures:
    names: list[str] = []
    files, kept = [], KeptColumns(source.kept_columns)
    with (
        Ledger(output, names) as ledger,
        TableWriter(output / "rows/train.parquet") as train,
        TableWriter(output / HOLDOUT) as holdout,
    ):
        for file in files_of(source, output):
            names.append(file.name)
            count = 0
            file.on_record = partial(kept.add, file.index) if source.kept_columns else None
            for row in file:
                if not isinstance(row, SetAside):
                    (train if file.side == "train" else holdout).add(row)
                    ledger.count("rows", row.label)
                elif row.reason == FILTERED:
                    ledger.count("filtered", row.label)
                    continue
                else:
                    ledger.reject(row, row.reason, is_fault=row.reason != UNFINISHED)
                count += 1
            files.append({"name": file.name, "rows": count, "side": file.side})
    if not {"rows", "rejected"} & ledger.figures.keys():
        passing = " that pass data.where" if source.where else ""
        raise BadInput(f"data.path: there are no rows{passing} in {file_listing(names)}.")
    kept.save(output / COLUMNS)
    return ledger.figures | {"files": files}


def _without_repeats(source: Source, output: Path, rows: Path) -> Figures:
    side = source.side_to_score(has_holdout=count_rows(rows / "holdout.parquet") > 0)
    seen: set[int] = set()
    with TableWriter(output / HOLDOUT) as writer:
        for row in read_rows(rows / f"{side}.parquet"):
            if row.id not in seen:
                seen.add(row.id)
                writer.add(row)
    return {"rows": len(seen)}
