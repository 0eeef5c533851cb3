"""The template step: render every row, on all cores where there are enough rows to repay that."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from joblib import Parallel, delayed
from numpy.typing import NDArray

from sft_core.base.digests import source_version
from sft_core.config.settings import Recipe
from sft_core.data.row_stats import RowStats
from sft_core.data.source import RowTable
from sft_core.data.tables import (
    Row,
    SetAside,
    TableReader,
    TableWriter,
    read_blocks,
    rows_in,
    runs,
    with_column,
)
from sft_core.host.hardware import cores
from sft_core.host.processes import collect_garbage_rarely, die_with
from sft_core.store import Figures, Part, Work
from sft_core.store.outputs import same_but_for_rows
from sft_core.text.profile import Profile
from sft_core.text.rendering import Renderer, TemplateSettings, check_options

log = logging.getLogger(__name__)

# JOINED: Finds the rows of a table that an earlier output of the same step has already dealt
# JOINED: with.  A row's text and its ids depend on nothing but that row. So each output lists a
# JOINED: hash of every row that went into it, and the next one copies the results for the hashes
# JOINED: that it has too.

NEW = -1


class Reuse:
    def __init__(self, table: Path, earlier: Sequence[Path], in_order: bool = False) -> None:
        """With `in_order`, an output is of no use if its rows have been shuffled since."""
        self._table, self._file = table, f"{table.stem}.inputs.npy"
        self.hashes = np.fromiter(_hashes(table), np.uint64)
        self.outputs = np.full(len(self.hashes), NEW, np.int32)
        """For each row, the index of the earlier output that has it, or `NEW`."""
        self.positions = np.zeros(len(self.hashes), np.int64)
        """For each row, its place in that output's list."""
        for index, folder in enumerate(earlier):
            if (folder / self._file).exists() and (self.outputs == NEW).any():
                self._take_from(index, np.load(folder / self._file), in_order)
        self.new_rows = int((self.outputs == NEW).sum())
        if reused := len(self.hashes) - self.new_rows:
            side = "training" if table.stem == "train" else "held-out"
            log.info(
                f"{reused:,} of {len(self.hashes):,} {side} rows were done before, and are reused"
            )

    def new_rows_by_block(self) -> Iterator[list[Row]]:
        for places, block in read_blocks(self._table):
            yield rows_in(block.filter(self.outputs[places] == NEW))

    def stretches(self, rows: slice) -> Iterator[tuple[slice, int, int]]:
        """Cut these rows into stretches that are all new, or that lie in a row in one output.
        Each is a slice of `rows`, with the index of its output and its first position there."""
        outputs, positions = self.outputs[rows], self.positions[rows]
        breaks = (np.diff(outputs) != 0) | ((np.diff(positions) != 1) & (outputs[1:] != NEW))
        for run in runs(breaks, len(outputs)):
            yield run, int(outputs[run.start]), int(positions[run.start])

    def save(self, output: Path, has_result: NDArray[np.bool_]) -> None:
        np.save(output / self._file, self.hashes[has_result])

    def _take_from(self, index: int, theirs: NDArray[np.uint64], in_order: bool) -> None:
        if not len(theirs):
            return
        order, rows = np.argsort(theirs), np.flatnonzero(self.outputs == NEW)
        positions = order[np.searchsorted(theirs[order], self.hashes[rows]) % len(order)]
        is_there = theirs[positions] == self.hashes[rows]
        rows, positions = rows[is_there], positions[is_there]
        if not in_order or (np.diff(positions) < 0).sum() <= 10 + len(rows) // 100:
            self.outputs[rows], self.positions[rows] = index, positions


def _hashes(table: Path) -> Iterator[int]:
    for _, block in read_blocks(table):
        bodies, labels = block["body"].cast("binary").to_pylist(), block["label"].to_pylist()
        yield from map(xxhash.xxh3_64_intdigest, bodies, (label + 1 for label in labels))


# For fewer rows than this, a process does not repay the second that it takes to start.
_ROWS_PER_PROCESS = 15_000


def template_work(recipe: Recipe, table: RowTable, tokenizer: Part, to_score: bool = False) -> Work:
    version = source_version(("text/*.py", "data/**/*.py"), ("pyarrow", "transformers", "jinja2"))
    settings = TemplateSettings.of(recipe).but(rows_text_only=to_score or None)
    inputs = {"rows": table.rows, "tokenizer": tokenizer}
    how = {"files": table.files, "model_name": recipe.model.template_name}
    return Work("template", version, template, settings, inputs, how, builds_on=same_but_for_rows)


def template_stream(
    recipe: Recipe, tokenizer: Path, rows: Iterable[Row | SetAside]
) -> Iterator[Row | SetAside]:
    """Render rows one by one, as the template step does, but store nothing."""
    settings, profile = TemplateSettings.of(recipe), Profile.read(tokenizer)
    check_options(recipe.model.template_options, profile)
    return map(Renderer(settings, profile, recipe.model.template_name).render_row, rows)


def template(
    settings: TemplateSettings,
    output: Path,
    rows: Path,
    tokenizer: Path,
    files: Sequence[str],
    model_name: str,
    earlier: Sequence[Path] = (),
) -> Figures:
    profile = Profile.read(tokenizer)
    with RowStats(output, files) as ledger:
        for table in sorted(rows.glob("*.parquet")) if rows.is_dir() else [rows]:
            reuse = Reuse(table, earlier, in_order=True)
            processes = max(1, min(cores(), 16, reuse.new_rows // _ROWS_PER_PROCESS))
            setup = {"initializer": _set_up, "initargs": (os.getpid(),)} if processes > 1 else {}
            rendered = Parallel(processes, return_as="generator", batch_size=1, **setup)(
                delayed(_render)(block, settings, profile, model_name)
                for block in reuse.new_rows_by_block()
            )
            stored = [folder / "rows" / table.name for folder in earlier]
            _write(output, table, reuse, stored, rendered, ledger)
    return ledger.figures


def _write(
    output: Path,
    table: Path,
    reuse: Reuse,
    stored: Sequence[Path],
    rendered: Iterable[list[Row | SetAside]],
    ledger: RowStats,
) -> None:
    """Write the table with each row's text: from `rendered` if the row is new, else as stored."""
    reader, is_kept = cache(TableReader), np.ones(len(reuse.hashes), bool)
    with TableWriter(output / "rows" / table.name) as writer:
        for (places, block), new_rows in zip(read_blocks(table), rendered, strict=True):
            outputs, bodies = reuse.outputs[places], np.empty(len(block), object)
            for index in set(outputs.tolist()) - {NEW}:
                found = reader(stored[index]).take(reuse.positions[places][outputs == index])
                bodies[outputs == index] = pa.concat_tables(found)["body"].to_numpy()
            for at, row in zip(np.flatnonzero(outputs == NEW), new_rows, strict=True):
                if isinstance(row, SetAside):
                    ledger.reject(row, row.reason)
                    is_kept[places.start + at] = False
                else:
                    bodies[at] = row.body
            block = with_column(block, "body", bodies).filter(is_kept[places])
            ledger.count_block(table.stem, block)
            writer.extend(block)
    reuse.save(output, is_kept)


def _set_up(parent: int) -> None:
    die_with(parent)
    collect_garbage_rarely()


def _render(
    block: list[Row], settings: TemplateSettings, profile: Profile, model_name: str
) -> list[Row | SetAside]:
    return list(map(Renderer(settings, profile, model_name).render_row, block)) if block else []
