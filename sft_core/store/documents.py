"""Small JSON documents that carry a format version and are replaced whole."""

import json
import os
from pathlib import Path
from typing import Self
from uuid import uuid4

from sft_core.errors import Failure
from sft_core.frozen import Frozen


class Document(Frozen):
    format: int = 1

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid4().hex}")
        try:
            with draft.open("wb") as file:
                file.write(self.model_dump_json(indent=1).encode())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Raises `ValueError` for a damaged document, and `Failure` for one from the future."""
        fields = json.loads(path.read_bytes())
        known = cls.model_fields["format"].default
        if isinstance(fields, dict) and fields.get("format", known) > known:
            raise Failure(f"{path} was written by a newer sft. Upgrade to read it.")
        return cls.model_validate(fields)
