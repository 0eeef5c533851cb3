"""The tokenize step: ids and trained spans for every rendered row, within the length limit."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sft_core.base.digests import source_version
from sft_core.base.errors import BadInput, Unusable
from sft_core.config.settings import Recipe
from sft_core.data.balance import check_side
from sft_core.data.ledger import Ledger
from sft_core.data.source import Table
from sft_core.data.tables import NO_LABEL, SPLITS, Row, SetAside, read_blocks
from sft_core.store import Figures, Part, Work
from sft_core.text.encoding import EncodedRow, Encoder, OverLong, TokenizeSettings
from sft_core.text.token_rows import TokenWriter

log = logging.getLogger(__name__)


def tokenize_work(recipe: Recipe, rendered: Table, tokenizer: Part) -> Work:
    version = source_version(("text/*.py", "data/*.py"), ("tokenizers",))
    settings = TokenizeSettings.of(recipe.data)
    inputs = {"rows": rendered.rows, "tokenizer": tokenizer}
    return Work("tokenize", version, tokenize, settings, inputs, {"files": rendered.files})


def tokenize_stream(
    recipe: Recipe, tokenizer: Path, rows: Iterator[Row | SetAside]
) -> Iterator[EncodedRow]:
    """Encode rows as they come, as the tokenize step does, but store nothing."""
    encoder = Encoder(TokenizeSettings.of(recipe.data), tokenizer)
    return (encoder.encode_rows([row])[0] for row in rows)


def tokenize(
    settings: TokenizeSettings, output: Path, rows: Path, tokenizer: Path, files: Sequence[str]
) -> Figures:
    encoder = Encoder(settings, tokenizer)
    lengths: Counter[int] = Counter()
    trained = cut = 0
    with Ledger(output, files) as ledger:
        for table in sorted(rows.glob("*.parquet")):
            side = table.stem
            with TokenWriter(output / side, with_choices=side == "holdout") as writer:
                for row, encoded in _encoded(encoder, table):
                    if isinstance(encoded, OverLong):
                        ledger.count("too_long", row.label)
                    elif isinstance(encoded, Unusable):
                        ledger.reject(row, str(encoded))
                    elif isinstance(row, Row):
                        ledger.count(side, row.label)
                        writer.add(row.id, row.group, row.label, encoded)
                        cut += encoded.was_cut
                        for ids, spans in encoded.sequences:
                            lengths[len(ids)] += 1
                            trained += sum(end - start for start, end in spans)
    return ledger.figures | {
        "cut": cut,
        "limit": encoder.limit,
        "tokens": sum(length * count for length, count in lengths.items()),
        "trained_tokens": trained,
        "lengths": histogram(lengths),
    }


def _encoded(encoder: Encoder, table: Path) -> Iterator[EncodedRow]:
    """Encode a table two blocks at a time, so the tokenizer's threads work while Python does."""
    with ThreadPoolExecutor(2) as pool:
        pending = []
        for block in read_blocks(table):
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
    for side in SPLITS:
        counts = figures["by_label"].get(side, {})
        check_side(side, {NO_LABEL if key == "none" else int(key): n for key, n in counts.items()})
