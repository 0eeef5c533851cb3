"""File formats. A reader turns one open file into records, and changes no character of them."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import fsspec
from fsspec.utils import infer_compression

from sft_core.base.errors import BadInput
from sft_core.data.readers.columnar import read_arrow, read_parquet
from sft_core.data.readers.delimited import read_delimited
from sft_core.data.readers.json_files import read_json, read_json_lines
from sft_core.data.readers.records import OpenFile, Record
from sft_core.data.readers.workbooks import read_workbook

READERS: dict[str, Callable[[OpenFile], Iterator[Record]]] = {
    "jsonl": read_json_lines,
    "ndjson": read_json_lines,
    "json": read_json,
    "csv": read_delimited,
    "tsv": read_delimited,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "xlsx": read_workbook,
}


def format_of(name: str) -> str | None:
    path = _file_name(name)
    ending = (path.with_suffix("") if infer_compression(path.name) else path).suffix[1:]
    return ending if ending in READERS else None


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
            f"{', '.join(READERS)}, or say which it is: --set data.format=csv"
        )
    if records and READERS[file_format] not in (read_json, read_json_lines):
        raise BadInput(f"data.records finds rows in JSON, but {name} is {file_format}.")
    compression = infer_compression(_file_name(name).name)
    try:
        if compression == "zip" and len(zipfile.ZipFile(path).namelist()) != 1:
            raise BadInput(f"{name} should hold one file. Unpack it, and name the folder.")
        with fsspec.filesystem("file").open(path, compression=compression) as stream:
            file = OpenFile(name, stream, encoding, is_header, may_be_header, records, sheet)
            yield from READERS[file_format](file)
    except BadInput:
        raise
    except Exception as error:  # Each decompressor and each parser has its own kind.
        raise BadInput(f"{name} cannot be read as {file_format}: {error}") from None


def _file_name(name: str) -> PurePosixPath:
    return PurePosixPath((name.partition("?")[0] if "://" in name else name).lower())
