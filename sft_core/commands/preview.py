"""Rows as the model sees them, through the same code as a run, with nothing dropped or split."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from sft_core.base.errors import BadInput, Unusable, file_listing
from sft_core.config.settings import Recipe
from sft_core.data import sidecars
from sft_core.data.formats.cells import plain_name
from sft_core.data.pinning import fetch
from sft_core.data.reading import FileRows
from sft_core.pipeline import pins
from sft_core.pipeline import works as steps
from sft_core.store.home import Home
from sft_core.text.encoding import Masked
from sft_core.text.row_encoder import RowEncoder


@dataclass(frozen=True)
class Previewed:
    file: str
    row: int
    line: int
    label: int
    sequences: tuple[Masked, ...] = ()
    rejected: str | None = None


class Preview:
    def __init__(self, home: Home, recipe: Recipe) -> None:
        pinned = pins.pin(recipe)
        self._settings = steps.read_settings(recipe, pinned)
        folder = steps.tokenizer(recipe, pinned).do(home).folder / "tokenizer"
        self._encoder = RowEncoder(recipe, folder, steps.template_name(recipe))
        self.tokenizer = self._encoder.tokenizer
        self._files: list[FileRows] = []

    @property
    def unused_columns(self) -> list[str]:
        """Those that have had no say in the rows that were read so far, nor in a slice."""
        sliced = set(map(plain_name, self._settings.kept_columns))
        unused = dict.fromkeys(name for file in self._files for name in file.unused_columns)
        return [name for name in unused if plain_name(name) not in sliced]

    def __iter__(self) -> Iterator[Previewed]:
        names, any_row = [], False
        with TemporaryDirectory() as scratch:
            for source, (name, path, _) in enumerate(fetch(self._settings.sources, Path(scratch))):
                names.append(name)
                self._files.append(FileRows(self._settings, path, name, source))
                rows = sidecars.rows_among(self._settings.sources, self._files[-1])
                for row, result in self._encoder.encode(rows):
                    any_row, place = True, (name, row.row, row.line, row.label)
                    if isinstance(result, Unusable):
                        yield Previewed(*place, rejected=str(result))
                    else:
                        yield Previewed(*place, tuple(result.sequences))
        if not any_row:
            raise BadInput(f"data.path: there are no rows in {file_listing(names)}.")
