"""Rows as the model sees them, through the same code as a run, with nothing dropped or split."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from sft_core import pins, steps
from sft_core.data.example import Example
from sft_core.data.reading import SetAside, read_rows
from sft_core.data.sources import fetch
from sft_core.data.tables import Row
from sft_core.errors import BadInput, Unusable
from sft_core.settings import Recipe
from sft_core.store.home import Home
from sft_core.text.encoding import Encoder, Masked, TokenizeSettings
from sft_core.text.profile import Profile
from sft_core.text.rendering import Rendered, Renderer, TemplateSettings

_BLOCK = 64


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
        self._renderer = Renderer(
            TemplateSettings.taken_from(recipe.data),
            Profile.read(folder),
            steps.template_name(recipe),
        )
        self._encoder = Encoder(TokenizeSettings.taken_from(recipe.data), folder)
        self.tokenizer = self._encoder.tokenizer

    def __iter__(self) -> Iterator[Previewed]:
        names, any_row = [], False
        with TemporaryDirectory() as scratch:
            for source, (name, path, _) in enumerate(fetch(self._settings.sources, Path(scratch))):
                names.append(name)
                rows = read_rows(self._settings, path, name, source)
                while block := list(islice(rows, _BLOCK)):
                    any_row = True
                    yield from self._block(name, block)
        if not any_row:
            raise BadInput(f"data.path: there are no rows in {', '.join(names)}.")

    def _block(self, file: str, block: list[Row | SetAside]) -> Iterator[Previewed]:
        rendered = list(map(self._render, block))
        usable = [
            (each, row.label)
            for each, row in zip(rendered, block, strict=True)
            if isinstance(each, Rendered)
        ]
        encoded = iter(
            self._encoder.encode([each for each, _ in usable], [label for _, label in usable])
        )
        for row, text in zip(block, rendered, strict=True):
            result = next(encoded) if isinstance(text, Rendered) else text
            if isinstance(result, Unusable):
                yield Previewed(file, row.row, row.line, row.label, rejected=str(result))
            else:
                yield Previewed(file, row.row, row.line, row.label, tuple(result.sequences))

    def _render(self, row: Row | SetAside) -> Rendered | Unusable:
        if isinstance(row, SetAside):
            return Unusable(row.reason)
        try:
            return self._renderer.render(Example.model_validate_json(row.body))
        except Unusable as reason:
            return reason
