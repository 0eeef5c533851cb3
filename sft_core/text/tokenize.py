"""The tokenize step: ids and trained spans for every rendered row, within the length limit."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sft_core.base.digests import source_version
from sft_core.base.errors import BadInput, Unusable
from sft_core.config.settings import Recipe
from sft_core.data.balance import check_sides
from sft_core.data.row_stats import RowStats
from sft_core.data.source import RowTable
from sft_core.data.tables import NO_LABEL, SPLITS, Row, SetAside, read_blocks
from sft_core.store import Figures, Part, Work
from sft_core.store.outputs import same_but_for_rows
from sft_core.text.encoding import Encoded, EncodedRow, Encoder, OverLong, TokenizeSettings
from sft_core.text.template import NEW, Reuse
from sft_core.text.token_rows import TokenRows, TokenWriter, repeat_examples

log = logging.getLogger(__name__)

_WHOLE, _CUT, _TOO_LONG, _REJECTED = range(4)
_FATES = "fates.npy"


def tokenize_work(recipe: Recipe, rendered: RowTable, tokenizer: Part) -> Work:
    version = source_version(("text/*.py", "data/**/*.py"), ("tokenizers",))
    settings = TokenizeSettings.of(recipe.data)
    inputs = {"rows": rendered.rows, "tokenizer": tokenizer}
    how = {"files": rendered.files}
    return Work("tokenize", version, tokenize, settings, inputs, how, builds_on=same_but_for_rows)


def tokenize_stream(
    recipe: Recipe, tokenizer: Path, rows: Iterator[Row | SetAside]
) -> Iterator[EncodedRow]:
    """Encode rows as they come, as the tokenize step does, but store nothing."""
    encoder = Encoder(TokenizeSettings.of(recipe.data), tokenizer)
    return (encoder.encode_rows([row])[0] for row in rows)


def tokenize(
    settings: TokenizeSettings,
    output: Path,
    rows: Path,
    tokenizer: Path,
    files: Sequence[str],
    earlier: Sequence[Path] = (),
) -> Figures:
    encoder, tally = Encoder(settings, tokenizer), _TokenCounter()
    with RowStats(output, files) as ledger:
        for table in sorted(rows.glob("*.parquet")):
            fates = _write(output, table, encoder, earlier, ledger)
            keys = pq.read_table(table, columns=["member", "label", "times"])
            kept = keys.filter(fates <= _CUT)
            ledger.count_block("too_long", keys.filter(fates == _TOO_LONG))
            ledger.count_block(table.stem, kept)
            repeat_examples(output / table.stem, kept["times"].to_numpy())
            tally.add(table.stem, TokenRows(output / table.stem), kept, fates)
    return ledger.figures | {"limit": encoder.limit} | tally.figures


def _write(
    output: Path, table: Path, encoder: Encoder, earlier: Sequence[Path], ledger: RowStats
) -> NDArray[np.int8]:
    """Encode the table's new rows, and copy the ids of the others. Returns each row's fate."""
    side, reuse = table.stem, Reuse(table, earlier)
    stored = cache(lambda index: _EarlierSide(earlier[index], side))
    fates, encoded = np.empty(len(reuse.hashes), np.int8), _encoded(encoder, reuse)
    with TokenWriter(output / side, with_choices=side == "holdout") as writer:
        for places, block in read_blocks(table):
            ids, groups = block["id"].to_numpy(), block["group"].to_numpy()
            for run, index, start in reuse.stretches(places):
                if index == NEW:
                    rows = islice(encoded, run.stop - run.start)
                    fates[places][run] = [_add(writer, ledger, *each) for each in rows]
                else:
                    fates[places][run] = stored(index).copy(writer, start, ids[run], groups[run])
    reuse.save(output, fates != _REJECTED)
    np.save(output / f"{side}.{_FATES}", fates[fates != _REJECTED])
    return fates


def _add(
    writer: TokenWriter, ledger: RowStats, row: Row | SetAside, encoded: Encoded | Unusable
) -> int:
    if isinstance(encoded, OverLong):
        return _TOO_LONG
    if isinstance(encoded, Unusable):
        ledger.reject(row, str(encoded))
        return _REJECTED
    assert isinstance(row, Row)
    writer.add(row.id, row.group, row.label, encoded)
    return _CUT if encoded.was_cut else _WHOLE


class _EarlierSide:
    """One side of an earlier output. It remembers the rows that were too long, but has no ids."""

    def __init__(self, folder: Path, side: str) -> None:
        self._rows, self._fates = TokenRows(folder / side), np.load(folder / f"{side}.{_FATES}")
        self._examples_before = np.concatenate([[0], np.cumsum(self._fates <= _CUT)])

    def copy(self, writer: TokenWriter, start: int, ids: NDArray, groups: NDArray) -> NDArray:
        fates = self._fates[start : start + len(ids)]
        examples = slice(*self._examples_before[[start, start + len(ids)]])
        writer.copy(self._rows, examples, ids[fates <= _CUT], groups[fates <= _CUT])
        return fates


class _TokenCounter:
    """The step's figures. Tokens count as often as an epoch sees them, and lengths count once."""

    def __init__(self) -> None:
        self._lengths: Counter[int] = Counter()
        self._totals = {"cut": 0, "tokens": 0, "trained_tokens": 0}
        self._epoch: dict[str, Figures] = {}

    def add(self, side: str, rows: TokenRows, keys: pa.Table, fates: NDArray[np.int8]) -> None:
        times, members = keys["times"].to_numpy(), keys["member"].to_numpy()
        lengths, owners, trained = rows.sizes()
        self._lengths.update(lengths.tolist())
        self._totals["cut"] += int((fates == _CUT).sum())
        for member in np.unique(members).tolist():
            own = np.where(members == member, times, 0).astype(np.int64)
            counts = {
                "tokens": int(lengths @ own[owners]),
                "trained_tokens": int(trained @ own[owners]),
            }
            self._totals |= {name: self._totals[name] + count for name, count in counts.items()}
            if side == "train":
                self._epoch[str(member)] = {"seen": int(own.sum())} | counts

    @property
    def figures(self) -> Figures:
        return self._totals | {"lengths": histogram(self._lengths), "epoch": self._epoch}


def _encoded(encoder: Encoder, reuse: Reuse) -> Iterator[EncodedRow]:
    """Encode new rows two blocks at a time, so the tokenizer's threads work while Python does."""
    with ThreadPoolExecutor(2) as pool:
        pending = []
        for block in filter(None, reuse.new_rows_by_block()):
            pending.append(pool.submit(encoder.encode_rows, block))
            if len(pending) == 2:
                yield from pending.pop(0).result()
        for future in pending:
            yield from future.result()


def histogram(lengths: Counter[int], bins: int = 10) -> dict[str, int]:
    if not lengths:
        return {}
    low = min(lengths)
    width = (max(lengths) - low) // bins + 1
    counts = dict.fromkeys(range(low, max(lengths) + 1, width), 0)
    for length, count in lengths.items():
        counts[length - (length - low) % width] += count
    return {f"{start}-{start + width - 1}": count for start, count in counts.items()}


def check_tokenized(figures: Figures) -> None:
    """Fail or warn if rows were too long. It reads the step's figures, so works on a cache hit."""
    too_long, kept = figures.get("too_long", 0), sum(figures.get(side, 0) for side in SPLITS)
    if too_long:
        message = f"{too_long:,} of {too_long + kept:,} rows are over {figures['limit']:,} tokens"
        if too_long > kept:
            raise BadInput(f"{message}. Raise data.max_length, if the model allows longer rows.")
        log.warning("%s, and are left out (data.max_length)", message)
    if figures["cut"]:
        log.warning("%s rows are cut to %s tokens", f"{figures['cut']:,}", figures["limit"])
    labels = {side: figures["by_label"].get(side, {}) for side in SPLITS}
    check_sides({s: {NO_LABEL if k == "none" else int(k) for k in labels[s]} for s in SPLITS})
