"""The base of every object that is stored, hashed or sent to another process."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @classmethod
    def taken_from(cls, section: BaseModel, **others: Any) -> Self:
        """Build from the fields of `section` that have the same names as ours. It is kept for
        users' own steps: sft names each field, so that a forgotten one is an error."""
        shared = {name: value for name, value in section if name in cls.model_fields}
        return cls(**shared | others)

    def but(self, **changes: Any) -> Self:
        """A copy with these fields changed. They are not validated again."""
        return self.model_copy(update=changes)
