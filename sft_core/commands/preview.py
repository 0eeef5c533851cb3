"""Rows as the model sees them, through the same code as a run, with nothing dropped or split."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tokenizers import Tokenizer

from sft_core.base.errors import Unusable
from sft_core.config.settings import Recipe
from sft_core.data.formats.cells import plain_name
from sft_core.data.pinning import fetch
from sft_core.data.reading import FileRows, no_rows
from sft_core.data.row_reader import FILTERED
from sft_core.data.source import Source, errors_under, under
from sft_core.data.tables import Row, SetAside
from sft_core.model.files import tokenizer_work
from sft_core.pipeline import pins
from sft_core.pipeline.direct_run import streamed
from sft_core.store import Home
from sft_core.text.encoding import Masked
from sft_core.text.profile import load_tokenizer


class Previewed(NamedTuple):
    file: str
    row: int
    line: int
    label: int
    sequences: tuple[Masked, ...] = ()
    rejected: str | None = None


class Preview:
    def __init__(self, home: Home, recipe: Recipe) -> None:
        self._home, self.recipe, self._pins = home, recipe, pins.pin(recipe)
        self.sources = self._pins.data_source(recipe).members
        self._files: dict[str, list[FileRows]] = {}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._tokenizer_folder)

    def unused_columns(self, source: Source) -> list[str]:
        """The columns that no row read so far has used, and that no slice names."""
        sliced, files = set(map(plain_name, source.kept_columns)), self._files.get(source.name, [])
        unused = dict.fromkeys(name for file in files for name in file.unused_columns)
        return [name for name in unused if plain_name(name) not in sliced]

    def __iter__(self) -> Iterator[Previewed]:
        return chain.from_iterable(map(self.rows_of, self.sources))

    def rows_of(self, source: Source) -> Iterator[Previewed]:
        rows = self._read(source)
        rows = chain([next(rows)], rows)  # Data that cannot be read costs no download.
        for row, result in streamed(self.recipe, self._tokenizer_folder, rows):
            place = (self._files[source.name][row.source].name, row.row, row.line, row.label)
            if isinstance(result, Unusable):
                yield Previewed(*place, rejected=under(source.section, str(result)))
            else:
                yield Previewed(*place, tuple(result.sequences))

    @cached_property
    def _tokenizer_folder(self) -> Path:
        work = tokenizer_work(self.recipe.model, self._pins.model, self._pins.chat_template)
        return work.do(self._home).folder / "tokenizer"

    def _read(self, source: Source) -> Iterator[Row | SetAside]:
        files = self._files[source.name] = []
        has_rows = has_kept_rows = False
        with TemporaryDirectory() as scratch, errors_under(source.section):
            for index, pinned in enumerate(fetch(source.pins, Path(scratch))):
                files.append(FileRows(source, pinned, index))
                for row in files[-1]:
                    has_rows = True
                    has_kept_rows |= isinstance(row, Row) or row.reason != FILTERED
                    yield row
            if not (has_kept_rows if source.section else has_rows):
                raise no_rows(source, {file.name: file.sample for file in files})
