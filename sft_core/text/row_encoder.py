"""Template and tokenize at one go, for the commands that answer row by row and store nothing."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from sft_core.base.errors import Unusable
from sft_core.config.settings import Recipe
from sft_core.data.example import Example
from sft_core.data.reading import SetAside
from sft_core.data.tables import Row
from sft_core.text.encoding import Encoded, Encoder, TokenizeSettings
from sft_core.text.profile import Profile
from sft_core.text.rendering import Rendered, Renderer, TemplateSettings, warn_of_unread_options

_BLOCK = 64


class RowEncoder:
    def __init__(self, recipe: Recipe, tokenizer: Path, model_name: str) -> None:
        profile, settings = Profile.read(tokenizer), TemplateSettings.of(recipe)
        warn_of_unread_options(settings, profile)
        self._renderer = Renderer(settings, profile, model_name)
        self._encoder = Encoder(TokenizeSettings.taken_from(recipe.data), tokenizer)
        self.tokenizer = self._encoder.tokenizer

    def encode(
        self, rows: Iterable[Row | SetAside]
    ) -> Iterator[tuple[Row | SetAside, Encoded | Unusable]]:
        rows = iter(rows)
        while block := list(islice(rows, _BLOCK)):
            texts = list(map(self._render, block))
            usable = {at: text for at, text in enumerate(texts) if isinstance(text, Rendered)}
            labels = [block[at].label for at in usable]
            encoded = iter(self._encoder.encode(list(usable.values()), labels))
            for row, text in zip(block, texts, strict=True):
                yield row, next(encoded) if isinstance(text, Rendered) else text

    def _render(self, row: Row | SetAside) -> Rendered | Unusable:
        if isinstance(row, SetAside):
            return Unusable(row.reason)
        try:
            return self._renderer.render(Example.model_validate_json(row.body))
        except Unusable as reason:
            return reason
