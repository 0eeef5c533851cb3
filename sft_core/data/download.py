"""The download step's rows: every pinned file, read into one form."""

from functools import partial
from pathlib import Path

from sft_core.base.errors import BadInput, file_listing
from sft_core.data import sidecars
from sft_core.data.columns import COLUMNS, KeptColumns
from sft_core.data.ledger import Ledger
from sft_core.data.pinning import Pin, fetch
from sft_core.data.readers.records import UNFINISHED
from sft_core.data.reading import FileRows, SetAside
from sft_core.data.row_reader import FILTERED, ReadSettings
from sft_core.data.tables import TableWriter
from sft_core.store.outputs import Figures


class DownloadSettings(ReadSettings):
    sources: tuple[Pin, ...]
    kept_columns: tuple[str, ...] = ()


def download(settings: DownloadSettings, output: Path) -> Figures:
    names: list[str] = []
    files, kept = [], KeptColumns(settings.kept_columns)
    (output / "rows").mkdir()
    with (
        Ledger(output, names) as ledger,
        TableWriter(output / "rows/train.parquet") as train,
        TableWriter(output / "rows/holdout.parquet") as holdout,
    ):
        for source, (name, path, side) in enumerate(fetch(settings.sources, output)):
            names.append(name)
            count = 0
            observe = partial(kept.add, source) if settings.kept_columns else None
            for row in sidecars.rows_among(
                settings.sources, FileRows(settings, path, name, source, observe)
            ):
                if not isinstance(row, SetAside):
                    (train if side == "train" else holdout).add(row)
                    ledger.count("rows", row.label)
                elif row.reason == FILTERED:
                    ledger.count("filtered", row.label)
                    continue
                else:
                    ledger.reject(row, row.reason, is_fault=row.reason != UNFINISHED)
                count += 1
            files.append({"name": name, "rows": count, "side": side})
    if not {"rows", "rejected"} & ledger.figures.keys():
        passing = " that pass data.where" if settings.where else ""
        raise BadInput(f"data.path: there are no rows{passing} in {file_listing(names)}.")
    kept.save(output / COLUMNS)
    return ledger.figures | {"files": files}
