"""What a step is given as its first argument."""

from pathlib import Path
from typing import Any, Literal, Protocol

from sft_core.config.recipe import Resolved
from sft_core.config.settings import Recipe
from sft_core.config.steps import StepName
from sft_core.store.home import Home
from sft_core.store.outputs import Output, Work
from sft_core.store.runs import RunRecord

Artifact = Literal[
    "data-report", "training", "training-report", "validation-report", "validation-plots"
]


class Context(Protocol):
    """All that cached work needs. A run has it, and so have `sft plan` and `sft eval`."""

    home: Home

    @property
    def resolved(self) -> Resolved: ...
    @property
    def recipe(self) -> Recipe: ...
    def reaches(self, step: StepName) -> bool: ...
    def do(self, work: Work) -> Output: ...


class Run(Context, Protocol):
    """What only a real run has. `tasks.run.Run` is the one implementation, and documents it."""

    id: str
    folder: Path
    record: RunRecord
    move: tuple[Path, Path] | None
    done: list[Output]
    latest: dict[str, Output]

    def do_ahead(self, work: Work) -> Output: ...
    def claim(self, key: str) -> None: ...
    def note(self, **fields: Any) -> None: ...
    def update(self, **fields: Any) -> None: ...
    def show(self, key: Artifact, description: str, markdown: str = "") -> None: ...
