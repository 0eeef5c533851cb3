"""The tokenize step: ids and trained spans for every rendered row, within the length limit."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sft_core.base.errors import BadInput, Unusable
from sft_core.data.balance import check_side
from sft_core.data.ledger import Ledger
from sft_core.data.tables import NO_LABEL, SPLITS, Row, read_blocks
from sft_core.store.outputs import Figures
from sft_core.text.encoding import Encoded, Encoder, OverLong, TokenizeSettings
from sft_core.text.rendering import Rendered
from sft_core.text.token_rows import TokenWriter

log = logging.getLogger(__name__)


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
                    else:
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


def _encoded(encoder: Encoder, table: Path) -> Iterator[tuple[Row, Encoded | Unusable]]:
    """Two blocks are in flight, so the tokenizer's threads work while Python sorts out the last."""

    def encode(block: list[Row]) -> list[tuple[Row, Encoded | Unusable]]:
        rendered = [Rendered.model_validate_json(row.body) for row in block]
        return list(zip(block, encoder.encode(rendered, [row.label for row in block]), strict=True))

    with ThreadPoolExecutor(2) as pool:
        pending = []
        for block in read_blocks(table):
            pending.append(pool.submit(encode, block))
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
    """Like `check_rejected`, this judges the step's figures, and so also runs when it is cached."""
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
