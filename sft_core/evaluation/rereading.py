"""This run's held-out rows under an earlier model's settings.

A champion may have had another prompt, with other columns, and another `data.group_by`. The source
is then read again under its settings, to give it its own prompt and to tell what it was trained on.
A model that was trained on ready-made prompts gets each graded row in the frame of those prompts.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from sft_core.base.digests import source_version
from sft_core.base.errors import BadInput, Failure, file_listing
from sft_core.base.frozen import Frozen
from sft_core.config.settings import DataSettings
from sft_core.data.download import download_work
from sft_core.data.file_rows import group_of
from sft_core.data.prompt_template import variables_of
from sft_core.data.row_reader import UNKNOWN_GROUP
from sft_core.data.source import RowTable
from sft_core.data.tables import HOLDOUT, SPLITS, TableWriter, read_rows
from sft_core.evaluation.exposure import were_trained_on
from sft_core.objectives import objective_of, step_reading
from sft_core.objectives.ready_made import ReadyMade
from sft_core.store import Do, Figures, Home, Output, Work
from sft_core.store.models import Model

_OWN_HASHES = "own_hashes.parquet"


def as_read_by(model: Model, table: RowTable, do: Do) -> RowTable:
    """The table with the columns that the model's own prompt needs."""
    return in_own_steps(model, _with_own_columns(model, table, do), do)


def in_own_steps(model: Model, table: RowTable, do: Do) -> RowTable:
    """The table with its solutions split, or not, as they would be for a caller of the model."""
    if not step_reading(model.recipe, model.recipe.data):
        return table
    splitting = _Splitting(separator=objective_of(model).separator(model.form, model.recipe.data))
    output = do(Work("split", _version(), _split, splitting, {"rows": table.rows}))
    return table.but(rows=output.part(HOLDOUT))


class _Splitting(Frozen):
    separator: str | None


def _split(settings: _Splitting, output: Path, rows: Path) -> Figures:
    with TableWriter(output / HOLDOUT) as writer:
        for row in read_rows(rows):
            if (example := row.example).kind == "graded":  # It can read no other.
                writer.add(row._replace(body=example.in_steps(settings.separator).as_json()))
    return {"rows": writer.count}


def _with_own_columns(model: Model, table: RowTable, do: Do) -> RowTable:
    own, objective = model.recipe.data, objective_of(model)
    check_frame(objective.ready_made(model.form, own), table, f"Model {model.id[:8]}")
    if in_frame := _in_frame(model, table, do):
        return table.but(rows=in_frame.part(HOLDOUT))
    if not objective.prompt_template(model.form, own) or _keeps_same_text(own, table):
        return table
    return table.but(rows=_reread(table, own, own.group_by, do).part(HOLDOUT))


def check_frame(prompts: ReadyMade | None, table: RowTable, who: str) -> None:
    """A score under a prompt that a model has never seen says little about that model."""
    if prompts and not prompts.frame and _has_graded_rows(table):
        raise BadInput(
            f"{who} is trained on ready-made prompts, and sft cannot tell how those frame a "
            f"question and a solution, which {file_listing(table.files)} has apart. Give its rows "
            "as such prompts too, or train with a data.prompt_template that writes the prompts."
        )


def trained_on(
    home: Home,
    model: Model,
    table: RowTable,
    scores: pd.DataFrame,
    earlier: Sequence[DataSettings],
    do: Do,
) -> pd.Series:
    """For each scored row, whether the model was trained on it, its question or its group.
    `earlier` are the settings of the models that this one may have continued from, whose groups it
    has inherited."""
    groups, ids, own = model.groups(), model.row_ids(), model.recipe.data
    seen = scores.group.isin(groups) | scores.index.isin(ids)
    if not model.trained:
        return seen
    rows = pd.read_parquet(table.rows.path, columns=["id"]).id
    seen |= scores.index.isin(rows[were_trained_on(home, model, table.rows, do)])
    if in_frame := _in_frame(model, table, do):
        hashes = pd.read_parquet(in_frame.folder / _OWN_HASHES)
        seen |= scores.index.isin(
            hashes.id[hashes.own_group.isin(groups) | hashes.own_id.isin(ids)]
        )
    inherited = earlier if model.lineage and model.lineage.start else ()
    for group_by in dict.fromkeys(each.group_by for each in (own, *inherited)):
        if group_by == table.source.members[0].group_by and _keeps_same_text(own, table):
            continue
        hashes = pd.read_parquet(_reread(table, own, group_by, do).folder / _OWN_HASHES)
        was_seen = hashes.own_group.isin(groups) | hashes.own_id.isin(ids)
        if group_by == own.group_by and not len(ids):
            was_seen |= _of_unknown_group(model, hashes.own_group)
        seen |= scores.index.isin(hashes.id[was_seen])
    return seen


def _reread(table: RowTable, own: DataSettings, group_by: tuple[str, ...], do: Do) -> Output:
    source = table.source.each_but(
        prompt_variables=variables_of(own.prompt_template),
        strip_thinking=own.strip_thinking,
        group_by=group_by,
        kept_columns=(),
        for_earlier_model=True,
    )
    inputs = {"held_out": table.rows, "reread": do(download_work(source, "reread")).part("rows")}
    return do(Work("align", _version(), _align, Frozen(), inputs))


def _in_frame(model: Model, table: RowTable, do: Do) -> Output | None:
    prompts = objective_of(model).ready_made(model.form, model.recipe.data)
    if not (prompts and prompts.frame and _has_graded_rows(table)):
        return None
    return do(Work("frame", _version(), _frame, prompts, {"rows": table.rows}))


def _has_graded_rows(table: RowTable) -> bool:
    return any(row.example.kind == "graded" for row in read_rows(table.rows.path))


def _frame(prompts: ReadyMade, output: Path, rows: Path) -> Figures:
    hashes = []
    with TableWriter(output / HOLDOUT) as writer:
        for row in read_rows(rows):
            if (own := row.example).kind == "graded":
                example = prompts.framed(own.but(label=row.label))
                row = row._replace(body=example.as_json())
                hashes.append((row.id, example.identity(), group_of(example.group)))
            writer.add(row)
    return _save_hashes(hashes, output)


def _align(_settings: Frozen, output: Path, held_out: Path, reread: Path) -> Figures:
    """Write the held-out rows with this run's ids and groups, but the text from `reread`.
    `_OWN_HASHES` maps each id to the id and group that the row has in `reread`."""
    by_place = {(row.source, row.row): row for row in read_rows(held_out)}
    hashes = []
    with TableWriter(output / HOLDOUT) as writer:
        for side in SPLITS:
            for earlier in read_rows(reread / f"{side}.parquet"):
                if row := by_place.get((earlier.source, earlier.row)):
                    writer.add(row._replace(body=earlier.body))
                    hashes.append((row.id, earlier.id, earlier.group))
    return _save_hashes(hashes, output)


def _version() -> str:
    sources = ("evaluation/rereading.py", "objectives/ready_made.py", "data/**/*.py")
    return source_version(sources, ("pyarrow",))


def _save_hashes(hashes: list[tuple[int, int, int]], output: Path) -> Figures:
    table = pd.DataFrame(hashes, columns=["id", "own_id", "own_group"], dtype="uint64")
    table.to_parquet(output / _OWN_HASHES)
    return {"rows": len(hashes)}


def _keeps_same_text(own: DataSettings, table: RowTable) -> bool:
    """Whether a graded row would have the fields that it has in the table."""
    source = table.source.members[0]
    other_variables = {*variables_of(own.prompt_template)} ^ {*source.prompt_variables}
    same_columns = other_variables <= {"question", "solution"}
    return same_columns and own.strip_thinking == source.strip_thinking


def _of_unknown_group(model: Model, groups: pd.Series) -> pd.Series:
    """A model that stored only its groups may have seen any row whose group is unknown."""
    unknown = groups == np.uint64(group_of(UNKNOWN_GROUP))
    if len(unknown) and unknown.all():
        raise Failure(
            f"Model {model.id[:8]} was trained with data.group_by="
            f"{','.join(model.recipe.data.group_by)}, which the data no longer has, so the rows "
            "that it has seen cannot be told. Restore that column, or give the recipe another name."
        )
    return unknown
