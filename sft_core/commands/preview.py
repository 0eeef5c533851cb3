"""Rows as the model sees them, through the same code as a run, with nothing dropped or split."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from sft_core.base.errors import BadInput, Unusable, file_listing
from sft_core.config.settings import Recipe
from sft_core.data.formats.cells import plain_name
from sft_core.data.reading import FileRows, files_of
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
        pinned = pins.pin(recipe)
        self._recipe, self._source = recipe, pinned.data_source(recipe)
        work = tokenizer_work(recipe.model, pinned.model, pinned.chat_template)
        self._folder = work.do(home).folder / "tokenizer"
        self.tokenizer = load_tokenizer(self._folder)
        self._files: list[FileRows] = []

    @property
    def unused_columns(self) -> list[str]:
        """The columns that no row read so far has used, and that no slice names."""
        sliced = set(map(plain_name, self._source.kept_columns))
        unused = dict.fromkeys(name for file in self._files for name in file.unused_columns)
        return [name for name in unused if plain_name(name) not in sliced]

    def __iter__(self) -> Iterator[Previewed]:
        row = None
        for row, result in streamed(self._recipe, self._folder, self._rows()):
            place = (self._files[row.source].name, row.row, row.line, row.label)
            if isinstance(result, Unusable):
                yield Previewed(*place, rejected=str(result))
            else:
                yield Previewed(*place, tuple(result.sequences))
        if row is None:
            names = [file.name for file in self._files]
            raise BadInput(f"data.path: there are no rows in {file_listing(names)}.")

    def _rows(self) -> Iterator[Row | SetAside]:
        self._files = []
        with TemporaryDirectory() as scratch:
            for file in files_of(self._source, Path(scratch)):
                self._files.append(file)
                yield from file
