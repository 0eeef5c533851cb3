"""Parquet, and Arrow as a file or as the stream that `datasets` saves."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sft_core.base.errors import BadInput
from sft_core.data.readers.records import (
    MAX_ROW_TEXT,
    TOO_LARGE,
    OpenFile,
    Record,
    within_limits,
)
from sft_core.data.values import ClassIndex


def read_parquet(file: OpenFile) -> Iterator[Record]:
    table = pq.ParquetFile(file.stream)
    for group in map(table.metadata.row_group, range(table.num_row_groups)):
        if group.total_byte_size > MAX_ROW_TEXT * max(group.num_rows, 1):
            raise BadInput(f"{file.name} cannot be read: {TOO_LARGE}.")
    return _records(table.iter_batches(batch_size=512), table.schema_arrow)


def read_arrow(file: OpenFile) -> Iterator[Record]:
    is_file = file.stream.read(6) == b"ARROW1"
    file.stream.seek(0)
    if not is_file:
        stream = pa.ipc.open_stream(file.stream)
        return _records(stream, stream.schema)
    table = pa.ipc.open_file(file.stream)
    return _records(map(table.get_batch, range(table.num_record_batches)), table.schema)


def _records(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[Record]:
    classes = _class_names(schema)
    for batch in batches:
        for row in batch.to_pylist():
            for column, names in classes.items():
                if isinstance(row.get(column), int) and 0 <= row[column] < len(names):
                    row[column] = ClassIndex(row[column], names)
            yield Record(0, within_limits({key: _without_nulls(cell) for key, cell in row.items()}))


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The class names of each `ClassLabel` column, which `datasets` puts in the metadata."""
    notes = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return {
        column: feature["names"]
        for column, feature in notes.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _without_nulls(value: Any) -> Any:
    """Drop null keys, since Arrow gives each struct every key that any row has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
