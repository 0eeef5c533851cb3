"""File formats. A parser turns one open file into records, and changes no character of them.

Parquet and Arrow are parsed here, and the others in a module each.
"""

import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.utils import infer_compression

from sft_core.base.errors import BadInput
from sft_core.data.parsers.delimited import read_delimited
from sft_core.data.parsers.json_files import read_json, read_json_lines
from sft_core.data.parsers.records import MAX_ROW_TEXT, TOO_LARGE, OpenFile, Record, within_limits
from sft_core.data.parsers.workbooks import read_workbook
from sft_core.data.values import ClassIndex


def read_records(
    path: Path,
    name: str,
    file_format: str | None,
    encoding: str,
    is_header: Callable[[Sequence[str]], bool],
    may_be_header: Callable[[Sequence[str]], bool] = lambda _: False,
    records: str | None = None,
    sheet: str | None = None,
) -> Iterator[Record]:
    """Read the file at `path`, which the user knows as `name`."""
    file_format = file_format or format_of(name)
    if file_format is None:
        raise BadInput(
            f"The name of {name} does not tell its format. Save it as one of "
            f"{', '.join(_PARSERS)}, or say which it is: --set data.format=csv"
        )
    if records and _PARSERS[file_format] not in (read_json, read_json_lines):
        raise BadInput(f"data.records finds rows in JSON, but {name} is {file_format}.")
    compression = infer_compression(_file_name(name).name)
    try:
        if compression == "zip" and len(zipfile.ZipFile(path).namelist()) != 1:
            raise BadInput(f"{name} should hold one file. Unpack it, and name the folder.")
        with fsspec.filesystem("file").open(path, compression=compression) as stream:
            file = OpenFile(name, stream, encoding, is_header, may_be_header, records, sheet)
            yield from _PARSERS[file_format](file)
    except BadInput:
        raise
    except Exception as error:  # Each decompressor and each parser has its own kind.
        raise BadInput(f"{name} cannot be read as {file_format}: {error}") from None


def format_of(name: str) -> str | None:
    path = _file_name(name)
    ending = (path.with_suffix("") if infer_compression(path.name) else path).suffix[1:]
    return ending if ending in _PARSERS else None


def _file_name(name: str) -> PurePosixPath:
    return PurePosixPath((name.partition("?")[0] if "://" in name else name).lower())


def _read_parquet(file: OpenFile) -> Iterator[Record]:
    table = pq.ParquetFile(file.stream)
    for group in map(table.metadata.row_group, range(table.num_row_groups)):
        if group.total_byte_size > MAX_ROW_TEXT * max(group.num_rows, 1):
            raise BadInput(f"{file.name} cannot be read: {TOO_LARGE}.")
    return _records(table.iter_batches(batch_size=512), table.schema_arrow)


def _read_arrow(file: OpenFile) -> Iterator[Record]:
    """Arrow as a file, or as the stream that `datasets` saves."""
    is_file = file.stream.read(6) == b"ARROW1"
    file.stream.seek(0)
    if not is_file:
        stream = pa.ipc.open_stream(file.stream)
        return _records(stream, stream.schema)
    table = pa.ipc.open_file(file.stream)
    return _records(map(table.get_batch, range(table.num_record_batches)), table.schema)


def _records(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[Record]:
    notes = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = notes.get("info", {}).get("features", {})
    classes = {name: each for name, each in features.items() if "ClassLabel" in json.dumps(each)}
    for batch in batches:
        for row in _as_shown(batch).to_pylist():
            row |= {name: _named(row[name], each) for name, each in classes.items() if name in row}
            yield Record(0, within_limits({key: _without_nulls(cell) for key, cell in row.items()}))


def _as_shown(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Widened as it is, the float32 0.7 would be 0.699999988. So it goes by way of its text."""
    for index, field in enumerate(batch.schema):
        if (as_text := _with_singles_as(pa.string(), field.type)) != field.type:
            column = batch[index].cast(as_text).cast(_with_singles_as(pa.float64(), field.type))
            batch = batch.set_column(index, field.name, column)
    return batch


def _with_singles_as(new: pa.DataType, kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([each.with_type(_with_singles_as(new, each.type)) for each in kind])
    if pa.types.is_list(kind):
        return pa.list_(kind.value_field.with_type(_with_singles_as(new, kind.value_type)))
    return new if pa.types.is_float32(kind) else kind


def _named(value: Any, feature: Any) -> Any:
    """The value with the names of each `ClassLabel` in it, which `datasets` puts in the metadata.
    It writes -1 for a row that has no class."""
    if isinstance(feature, list):
        feature = {"feature": feature[0]}
    if isinstance(value, int) and feature.get("_type") == "ClassLabel":
        return ClassIndex(value, feature["names"]) if 0 <= value < len(feature["names"]) else None
    if isinstance(value, list):
        return [_named(each, feature.get("feature", {})) for each in value]
    if isinstance(value, dict):
        return {key: _named(each, feature.get(key, {})) for key, each in value.items()}
    return value


def _without_nulls(value: Any) -> Any:
    """Drop null keys, since Arrow gives each struct every key that any row has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


_PARSERS: dict[str, Callable[[OpenFile], Iterator[Record]]] = {
    "jsonl": read_json_lines,
    "ndjson": read_json_lines,
    "json": read_json,
    "csv": read_delimited,
    "tsv": read_delimited,
    "parquet": _read_parquet,
    "arrow": _read_arrow,
    "xlsx": read_workbook,
}
