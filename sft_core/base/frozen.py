"""The bases of every object that is hashed, sent to another process, or stored as a JSON file."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from sft_core.base.errors import Failure
from sft_core.base.locations import write_atomically


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def but(self, **changes: Any) -> Self:
        """A copy with these fields changed. They are not validated again."""
        return self.model_copy(update=changes)


class Described(Frozen):
    """A `Frozen` whose schema has its fields' docstrings. Reading those slows the import."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Document(Frozen):
    """A JSON file with a format version, which is replaced whole or not at all."""

    format: int = 1
    """The default is the format that this version writes, and the highest that it reads."""

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, self.model_dump_json(indent=1, exclude_computed_fields=True))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Raises `ValueError` for a damaged document, and `Failure` for one from a newer sft."""
        return cls.parse(path.read_bytes(), path)

    @classmethod
    def parse(cls, content: bytes, name: object) -> Self:
        """As `load`, for the content of the file that has this name."""
        fields = json.loads(content)
        newer = Failure(f"{name} was written by a newer sft. Upgrade to read it.")
        number = fields.get("format") if isinstance(fields, dict) else None
        if isinstance(number, int) and number > cls.model_fields["format"].default:
            raise newer
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            if all(each["type"] == "extra_forbidden" for each in error.errors()):
                raise newer from None
            raise

    @classmethod
    def at(cls, path: Path) -> Self | None:
        """Load the document, or return None if it is missing or damaged."""
        with suppress(OSError, ValueError):
            return cls.load(path)
        return None
