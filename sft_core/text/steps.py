"""The work of the template and tokenize steps: a `Renderer`, then an `Encoder`, over whole tables.

A row's text and its ids depend on nothing but that row. So each output reuses earlier ones'.
"""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from joblib import Parallel, delayed
from numpy.typing import NDArray

from sft_core.base.digests import source_version
from sft_core.base.errors import Unusable
from sft_core.config.settings import Recipe
from sft_core.data.reuse import NEW, Reuse
from sft_core.data.row_stats import EpochStats, RowCounter, RowStats, TokenizeStats
from sft_core.data.source import RowTable
from sft_core.data.tables import (
    Row,
    SetAside,
    TableReader,
    TableWriter,
    read_blocks,
    rows_in,
    with_column,
)
from sft_core.host.hardware import cores
from sft_core.host.processes import collect_garbage_rarely, die_with
from sft_core.store import Part, Work
from sft_core.store.outputs import same_but_for_rows
from sft_core.text.encoding import Encoded, EncodedRow, Encoder, TokenizeSettings
from sft_core.text.profile import Profile
from sft_core.text.rendering import OverLong, Renderer, TemplateSettings, check_options
from sft_core.text.token_rows import TokenRows, TokenWriter, repeat_examples

log = logging.getLogger(__name__)

# For fewer rows than this, a process does not repay the second that it takes to start.
_ROWS_PER_PROCESS = 15_000
# What the tokenize step has done with a row.
_WHOLE, _CUT, _TOO_LONG, _REJECTED = range(4)
_STATUS_FILE = "fates.npy"


def template_work(recipe: Recipe, table: RowTable, tokenizer: Part, to_score: bool = False) -> Work:
    sources = ("text/*.py", "objectives/*.py", "data/**/*.py")
    version = source_version(sources, ("pyarrow", "transformers", "jinja2"))
    settings = TemplateSettings.of(recipe).but(rows_text_only=to_score or None)
    inputs = {"rows": table.rows, "tokenizer": tokenizer}
    how = {"files": table.files, "model_name": recipe.model.template_name}
    return Work("template", version, template, settings, inputs, how, builds_on=same_but_for_rows)


def tokenize_work(recipe: Recipe, rendered: RowTable, tokenizer: Part) -> Work:
    version = source_version(("text/*.py", "data/**/*.py"), ("tokenizers",))
    settings = TokenizeSettings.of(recipe.data)
    inputs = {"rows": rendered.rows, "tokenizer": tokenizer}
    how = {"files": rendered.files}
    return Work("tokenize", version, tokenize, settings, inputs, how, builds_on=same_but_for_rows)


def template_stream(
    recipe: Recipe, tokenizer: Path, rows: Iterable[Row | SetAside]
) -> Iterator[Row | SetAside]:
    """Render rows one by one, as the template step does, but store nothing."""
    settings, profile = TemplateSettings.of(recipe), Profile.read(tokenizer)
    check_options(recipe.model.template_options, profile)
    return map(Renderer(settings, profile, recipe.model.template_name).render_row, rows)


def tokenize_stream(
    recipe: Recipe, tokenizer: Path, rows: Iterator[Row | SetAside]
) -> Iterator[EncodedRow]:
    """Encode rows as they come, as the tokenize step does, but store nothing."""
    encoder = Encoder(TokenizeSettings.of(recipe.data), tokenizer)
    return (encoder.encode_rows([row])[0] for row in rows)


def template(
    settings: TemplateSettings,
    output: Path,
    rows: Path,
    tokenizer: Path,
    files: Sequence[str],
    model_name: str,
    earlier: Sequence[Path] = (),
) -> RowStats:
    """Render every row, on all cores where there are enough rows to repay that."""
    profile = Profile.read(tokenizer)
    with RowCounter(output, files) as counter:
        for table in sorted(rows.glob("*.parquet")) if rows.is_dir() else [rows]:
            reuse = _RowReuse(table, earlier, in_order=True)
            processes = max(1, min(cores(), 16, reuse.new_rows // _ROWS_PER_PROCESS))
            setup = (
                {"initializer": _set_up_renderer, "initargs": (os.getpid(),)}
                if processes > 1
                else {}
            )
            rendered = Parallel(processes, return_as="generator", batch_size=1, **setup)(
                delayed(_render_block)(block, settings, profile, model_name)
                for block in reuse.new_rows_by_block()
            )
            stored = [folder / "rows" / table.name for folder in earlier]
            _write_rendered(output, table, reuse, stored, rendered, counter)
    return counter.stats(RowStats)


def tokenize(
    settings: TokenizeSettings,
    output: Path,
    rows: Path,
    tokenizer: Path,
    files: Sequence[str],
    earlier: Sequence[Path] = (),
) -> TokenizeStats:
    """Write the ids and trained spans of every rendered row that is within the length limit."""
    encoder, tokens = Encoder(settings, tokenizer), _TokenCounter()
    with RowCounter(output, files) as counter:
        for table in sorted(rows.glob("*.parquet")):
            statuses = _write_tokens(output, table, encoder, earlier, counter)
            keys = pq.read_table(table, columns=["member", "label", "times"])
            kept = keys.filter(statuses <= _CUT)
            counter.count_block("too_long", keys.filter(statuses == _TOO_LONG))
            counter.count_block(table.stem, kept)
            repeat_examples(output / table.stem, kept["times"].to_numpy())
            tokens.add(table.stem, TokenRows(output / table.stem), kept, statuses)
    return counter.stats(
        TokenizeStats,
        limit=encoder.limit,
        cut=tokens.cut,
        tokens=tokens.total,
        trained_tokens=tokens.trained,
        lengths=histogram(tokens.lengths),
        epoch=tokens.epoch,
    )


class _RowReuse(Reuse):
    """For the rows of a table."""

    def __init__(self, table: Path, earlier: Sequence[Path], in_order: bool = False) -> None:
        hashes = np.fromiter(_hashes(table), np.uint64)
        super().__init__(hashes, earlier, f"{table.stem}.inputs.npy", in_order)
        self._table, self.new_rows = table, int(self.is_new.sum())
        if reused := len(hashes) - self.new_rows:
            side = "training" if table.stem == "train" else "held-out"
            log.info(f"{reused:,} of {len(hashes):,} {side} rows were done before, and are reused")

    def new_rows_by_block(self) -> Iterator[list[Row]]:
        for places, block in read_blocks(self._table):
            yield rows_in(block.filter(self.outputs[places] == NEW))


def _hashes(table: Path) -> Iterator[int]:
    for _, block in read_blocks(table):
        bodies, labels = block["body"].cast("binary").to_pylist(), block["label"].to_pylist()
        yield from map(xxhash.xxh3_64_intdigest, bodies, (label + 1 for label in labels))


def _write_rendered(
    output: Path,
    table: Path,
    reuse: _RowReuse,
    stored: Sequence[Path],
    rendered: Iterable[list[Row | SetAside]],
    counter: RowCounter,
) -> None:
    """Write the table with each row's text: from `rendered` if the row is new, else as stored."""
    reader, is_kept = cache(TableReader), np.ones(len(reuse.hashes), bool)
    with TableWriter(output / "rows" / table.name) as writer:
        for (places, block), new_rows in zip(read_blocks(table), rendered, strict=True):
            outputs, bodies = reuse.outputs[places], np.empty(len(block), object)
            for index, found, positions in reuse.by_output(places):
                rows = pa.concat_tables(reader(stored[index]).take(positions))
                bodies[found] = rows["body"].to_numpy()
            for at, row in zip(np.flatnonzero(outputs == NEW), new_rows, strict=True):
                if isinstance(row, SetAside):
                    counter.reject(row, row.reason)
                    is_kept[places.start + at] = False
                else:
                    bodies[at] = row.body
            block = with_column(block, "body", bodies).filter(is_kept[places])
            counter.count_block(table.stem, block)
            writer.extend(block)
    reuse.save(output, is_kept)


def _set_up_renderer(parent: int) -> None:
    die_with(parent)
    collect_garbage_rarely()


def _render_block(
    block: list[Row], settings: TemplateSettings, profile: Profile, model_name: str
) -> list[Row | SetAside]:
    return list(map(Renderer(settings, profile, model_name).render_row, block)) if block else []


def _write_tokens(
    output: Path, table: Path, encoder: Encoder, earlier: Sequence[Path], counter: RowCounter
) -> NDArray[np.int8]:
    """Encode the table's new rows, and copy the ids of the others. Returns each row's status."""
    side, reuse = table.stem, _RowReuse(table, earlier)
    stored = cache(lambda index: _EarlierSide(earlier[index], side))
    statuses, encoded = np.empty(len(reuse.hashes), np.int8), _encoded(encoder, reuse)
    with TokenWriter(output / side, with_choices=side == "holdout") as writer:
        for places, block in read_blocks(table):
            ids, groups = block["id"].to_numpy(), block["group"].to_numpy()
            for run, index, start in reuse.stretches(places):
                if index == NEW:
                    rows = islice(encoded, run.stop - run.start)
                    statuses[places][run] = [_add_tokens(writer, counter, *each) for each in rows]
                else:
                    statuses[places][run] = stored(index).copy(writer, start, ids[run], groups[run])
    reuse.save(output, statuses != _REJECTED)
    np.save(output / f"{side}.{_STATUS_FILE}", statuses[statuses != _REJECTED])
    return statuses


def _encoded(encoder: Encoder, reuse: _RowReuse) -> Iterator[EncodedRow]:
    """Encode new rows two blocks at a time, so the tokenizer's threads work while Python does."""
    with ThreadPoolExecutor(2) as pool:
        pending = []
        for block in filter(None, reuse.new_rows_by_block()):
            pending.append(pool.submit(encoder.encode_rows, block))
            if len(pending) == 2:
                yield from pending.pop(0).result()
        for future in pending:
            yield from future.result()


def _add_tokens(
    writer: TokenWriter, counter: RowCounter, row: Row | SetAside, encoded: Encoded | Unusable
) -> int:
    if isinstance(encoded, OverLong):
        return _TOO_LONG
    if isinstance(encoded, Unusable):
        counter.reject(row, str(encoded))
        return _REJECTED
    assert isinstance(row, Row)
    writer.add(row.id, row.group, row.label, encoded)
    return _CUT if encoded.was_cut else _WHOLE


class _EarlierSide:
    """One side of an earlier output. It remembers the rows that were too long, but has no ids."""

    def __init__(self, folder: Path, side: str) -> None:
        self._rows, self._statuses = (
            TokenRows(folder / side),
            np.load(folder / f"{side}.{_STATUS_FILE}"),
        )
        self._examples_before = np.concatenate([[0], np.cumsum(self._statuses <= _CUT)])

    def copy(self, writer: TokenWriter, start: int, ids: NDArray, groups: NDArray) -> NDArray:
        statuses = self._statuses[start : start + len(ids)]
        examples = slice(*self._examples_before[[start, start + len(ids)]])
        writer.copy(self._rows, examples, ids[statuses <= _CUT], groups[statuses <= _CUT])
        return statuses


class _TokenCounter:
    """Tokens count as often as an epoch sees them, and lengths count once."""

    def __init__(self) -> None:
        self.cut = self.total = self.trained = 0
        self.lengths: Counter[int] = Counter()
        self.epoch: dict[str, EpochStats] = {}

    def add(self, side: str, rows: TokenRows, keys: pa.Table, statuses: NDArray[np.int8]) -> None:
        times, members = keys["times"].to_numpy(), keys["member"].to_numpy()
        lengths, owners, trained = rows.sizes()
        self.lengths.update(lengths.tolist())
        self.cut += int((statuses == _CUT).sum())
        for member in np.unique(members).tolist():
            own = np.where(members == member, times, 0).astype(np.int64)
            share = EpochStats(
                seen=int(own.sum()),
                tokens=int(lengths @ own[owners]),
                trained_tokens=int(trained @ own[owners]),
            )
            self.total += share.tokens
            self.trained += share.trained_tokens
            if side == "train":
                self.epoch[str(member)] = share


def histogram(lengths: Counter[int], bins: int = 10) -> dict[str, int]:
    if not lengths:
        return {}
    low = min(lengths)
    width = (max(lengths) - low) // bins + 1
    counts = dict.fromkeys(range(low, max(lengths) + 1, width), 0)
    for length, count in lengths.items():
        counts[length - (length - low) % width] += count
    return {f"{start}-{start + width - 1}": count for start, count in counts.items()}
