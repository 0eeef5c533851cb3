"""How the next attempt saves memory after training ran out of it. The batch size never changes."""

from pathlib import Path
from typing import NoReturn, Self

from sft_core.base.errors import Failure, Transient
from sft_core.base.frozen import Document

ADVICE = (
    "Try train.zero_stage=3, train.offload=true, model.quantize=4bit, a lower lora.rank or "
    "data.max_length, or more GPUs."
)
_FILE = "relief.json"


class OomFallback(Document):
    checkpointing: bool = False
    max_tokens: int | None = None

    @classmethod
    def of(cls, work: Path) -> Self:
        return cls.load(work / _FILE) if (work / _FILE).exists() else cls()

    def escalate(self, work: Path, tokens: int, sequences: int, may_checkpoint: bool) -> NoReturn:
        """Save the next remedy for a micro-batch that did not fit, and end this attempt."""
        if may_checkpoint:
            more, remedy = self.but(checkpointing=True), "checkpoints its activations"
        elif sequences > 1:
            more, remedy = self.but(max_tokens=tokens // 2), f"holds at most {tokens // 2:,}"
        else:
            raise Failure(f"Out of memory, even for one row of {tokens:,} tokens. {ADVICE}")
        more.save(work / _FILE)
        raise Transient(f"Out of memory at {tokens:,} tokens. The next attempt {remedy}.")
