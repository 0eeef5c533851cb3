"""What is kept with an exported model: the figures of each form of it, and an index of models."""

from pydantic import Field

from sft_core.base.frozen import Document, Frozen
from sft_core.store.runs import Metrics
from sft_core.store.trust import Trust

GGUF_FOLDER, GGUF_FILE = "gguf", "gguf.json"
"""In a champion's folder or a published model, and in that folder."""
INDEX_FILE = "sft-models.json"
"""At the top of `publish.to`."""


class Fidelity(Frozen):
    """How an exported form of a model compares with its original, on the held-out rows."""

    metrics: Metrics
    reference: Metrics
    """The original's."""
    metric: str
    """The gate's."""
    drift: float
    """The most by which any row's score differs."""
    finding: str
    trust: Trust | None = Field(default=None, exclude=True)
    """Fitted on the export's own scores. It has a file of its own."""

    @property
    def is_equal(self) -> bool:
        return self.drift <= 0.01


class GgufFile(Frozen):
    name: str
    bytes: int
    fidelity: Fidelity


class Ggufs(Document):
    """The contents of `GGUF_FILE`."""

    model: str
    asked_for: str
    """A digest of the settings under which they were validated."""
    llama_cpp: str
    """The version that validated them."""
    types: dict[str, GgufFile]
    files: dict[str, str]
    """The digest of each other file in the folder."""


class ModelVersion(Frozen):
    """One model in `publish.to`. Its folder is named for its content, and is never changed but
    for its card and its calibration."""

    model: str
    folder: str
    form: str
    """A digest of what was asked for: merged or not, and which GGUF files."""
    files: dict[str, int]
    """Their sizes."""


class ModelIndex(Document):
    """The contents of `INDEX_FILE`. Replacing it is what publishes a model, or rolls one back."""

    track: str
    current: str
    tags: dict[str, ModelVersion]

    def find(self, tag: str) -> str | None:
        """A whole tag, given one such as `v3-1a2b3c4d` or `v3`."""
        return next((each for each in self.tags if tag in (each, each.partition("-")[0])), None)
