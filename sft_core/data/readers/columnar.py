"""Parquet, and the Arrow files that `datasets` saves."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sft_core.data.readers.records import OpenFile, Record, within_limits


def read_parquet(file: OpenFile) -> Iterator[Record]:
    return _records(pq.ParquetFile(file.stream).iter_batches(batch_size=512))


def read_arrow(file: OpenFile) -> Iterator[Record]:
    return _records(pa.ipc.open_stream(file.stream))


def _records(batches: Iterable[pa.RecordBatch]) -> Iterator[Record]:
    for batch in batches:
        for row in batch.to_pylist():
            yield Record(0, within_limits({name: _own_keys(cell) for name, cell in row.items()}))


def _own_keys(value: Any) -> Any:
    """Arrow gives each struct every key that any row has, as null. Take those out again."""
    if isinstance(value, dict):
        return {key: _own_keys(item) for key, item in value.items() if item is not None}
    return [_own_keys(item) for item in value] if isinstance(value, list) else value
