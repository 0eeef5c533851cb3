"""The models promoted under one name. Their files live here, out of the cache's reach."""

from datetime import datetime
from pathlib import Path

from sft_core.errors import Failure
from sft_core.frozen import Frozen
from sft_core.settings import Recipe
from sft_core.store.contents import Contents
from sft_core.store.documents import Document
from sft_core.store.home import Home
from sft_core.store.runs import Decision, Metrics, Published


class ModelPin(Frozen):
    name: str
    revision: str
    """A commit on the Hub. For a folder, a digest that changes when any file in it is written."""


class Champion(Frozen):
    id: str
    """A digest of the trained weights and of the base under them."""
    run: str
    promoted: datetime
    recipe: Recipe
    base: ModelPin
    base_digest: str
    files: Contents
    metrics: Metrics
    decision: Decision
    published: Published | None = None


class Champions(Document):
    history: tuple[Champion, ...] = ()
    """Oldest first."""

    @property
    def current(self) -> Champion | None:
        return self.history[-1] if self.history else None


def champions_file(home: Home, line: str) -> Path:
    return home.champions(line) / "champions.json"


def champion_folder(home: Home, line: str, model_id: str) -> Path:
    return home.champions(line) / model_id


def read_champions(home: Home, line: str) -> Champions:
    path = champions_file(home, line)
    try:
        return Champions.load(path)
    except FileNotFoundError:
        return Champions()
    except ValueError:
        raise Failure(
            f"{path} is damaged. Restore it, or move it away to start again from the base model."
        ) from None
