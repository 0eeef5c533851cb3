"""Matches this run's held-out rows with the same rows as an earlier model's recipe reads them.

A champion may have had another prompt, with other columns, and another `data.group_by`. So the data
is read once more under its settings, and matched to this run's rows by file and row.
"""

from pathlib import Path

import pandas as pd

from sft_core.base.frozen import Frozen
from sft_core.data.download import data_version
from sft_core.data.tables import HOLDOUT, SPLITS, TableWriter, read_rows
from sft_core.store.outputs import Figures, Part, Work

OWN_HASHES = "own_hashes.parquet"


def align_work(held_out: Part, reread: Part) -> Work:
    inputs = {"held_out": held_out, "reread": reread}
    return Work("align", data_version("pyarrow"), align, Frozen(), inputs)


def align(_settings: Frozen, output: Path, held_out: Path, reread: Path) -> Figures:
    """Write the held-out rows with this run's ids and groups, but the text from `reread`.
    `OWN_HASHES` maps each id to the id and group that the row has in `reread`."""
    by_place = {(row.source, row.row): row for row in read_rows(held_out)}
    hashes = []
    with TableWriter(output / HOLDOUT) as writer:
        for side in SPLITS:
            for earlier in read_rows(reread / f"{side}.parquet"):
                if row := by_place.get((earlier.source, earlier.row)):
                    writer.add(row._replace(body=earlier.body))
                    hashes.append((row.id, earlier.id, earlier.group))
    table = pd.DataFrame(hashes, columns=["id", "own_id", "own_group"], dtype="uint64")
    table.to_parquet(output / OWN_HASHES)
    return {"rows": len(hashes)}
