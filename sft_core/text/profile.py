"""The facts about a tokenizer that the text steps need, saved so that they never import torch."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import Field
from tokenizers import Tokenizer

from sft_core.base.frozen import Document

PROFILE = "sft_profile.json"
GENERATION_CONFIG = "generation_config.json"


class Profile(Document):
    chat_template: str | None
    tools_template: str | None
    """Some models keep a second template for conversations with tools."""
    named_tokens: dict[str, str]
    """`bos_token`, `eos_token` and the like, which templates refer to."""
    special_tokens: tuple[str, ...]
    added_tokens: tuple[str, ...]
    first_ids: tuple[int, ...]
    """What the tokenizer puts before a text by itself: a BOS, or nothing."""
    max_length: int | None
    stop_tokens: tuple[str, ...] = Field(default=(), exclude=True)
    """The stop tokens in the model's generation config, which is in the profile's folder."""

    @classmethod
    def of(cls, tokenizer: Any, max_length: int | None) -> Self:
        templates = tokenizer.chat_template
        templates = templates if isinstance(templates, dict) else {"default": templates}
        added = tokenizer.added_tokens_decoder.values()
        bare, with_special = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        named = tokenizer.special_tokens_map
        special = {*tokenizer.all_special_tokens, *(each.content for each in added if each.special)}
        return cls(
            chat_template=templates.get("default"),
            tools_template=templates.get("tool_use"),
            named_tokens={name: token for name, token in named.items() if isinstance(token, str)},
            special_tokens=tuple(sorted(special)),
            added_tokens=tuple(sorted(token.content for token in added)),
            first_ids=tuple(with_special[: with_special.index(bare[0])]) if bare else (),
            max_length=max_length,
        )

    @classmethod
    def read(cls, tokenizer_folder: Path) -> Self:
        return cls.load(tokenizer_folder / PROFILE).but(stop_tokens=_stop_tokens(tokenizer_folder))


def load_tokenizer(folder: Path) -> Tokenizer:
    """The folder's tokenizer, without any truncation or padding that its file asks for."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _stop_tokens(folder: Path) -> tuple[str, ...]:
    """The config's EOS tokens, if they are added tokens: a default id may mean one such as `#`."""
    if not (folder / GENERATION_CONFIG).exists():
        return ()
    ids = json.loads((folder / GENERATION_CONFIG).read_bytes()).get("eos_token_id")
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    tokens = {token["id"]: token["content"] for token in added if token["content"].strip()}
    ids = ids if isinstance(ids, list) else [ids]
    return tuple(tokens[each] for each in ids if each in tokens)
