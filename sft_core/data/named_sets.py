"""A set from `validation.sets`, made to look like held-out rows: one table, without repeats."""

from pathlib import Path

from sft_core.base.frozen import Frozen
from sft_core.data.tables import HOLDOUT, TableWriter, count_rows, read_blocks
from sft_core.store.outputs import Figures


class GatherSettings(Frozen):
    is_split_named: bool
    """A named split is read as the source's training side, beside its usual validation split."""


def gather(settings: GatherSettings, output: Path, rows: Path) -> Figures:
    own = count_rows(rows / "holdout.parquet") and not settings.is_split_named
    seen: set[int] = set()
    (output / "rows").mkdir()
    with TableWriter(output / HOLDOUT) as writer:
        for block in read_blocks(rows / ("holdout.parquet" if own else "train.parquet")):
            for row in block:
                if row.id not in seen:
                    seen.add(row.id)
                    writer.add(row)
    return {"rows": len(seen)}
