"""The champions of each track. A track is a series of runs that compete for one champion, the model
that was last promoted for use. Champions' files are kept apart from the cache of step outputs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Self

from sft_core.base.errors import Failure
from sft_core.base.frozen import Document
from sft_core.store.home import Home
from sft_core.store.models import Ancestor, ModelRecord
from sft_core.store.outputs import Contents, is_intact
from sft_core.store.runs import Decision, Metrics, Published
from sft_core.store.trust import Trust


class Champion(ModelRecord):
    """One promotion: the model, the run that trained it, and the scores on which it passed."""

    run: str
    promoted: datetime
    number: int = 1
    anchor: str | None = None
    """The id of the anchor (see `Champions.anchor`) during this promotion; None if it is itself."""
    base_digest: str
    files: Contents
    metrics: Metrics
    reference: Metrics = {}
    decision: Decision
    published: Published | None = None

    @property
    def tag(self) -> str:
        return f"v{self.number}-{self.id[:8]}"

    @property
    def ancestry(self) -> tuple[Ancestor, ...]:
        """The champions from the last one that was trained in full to this one."""
        own = self.increment
        last = Ancestor(id=self.id, tag=self.tag, new_rows=own.new_rows if own else None)
        return (*own.ancestors, last) if own else (last,)

    @property
    def latest_metrics(self) -> Metrics:
        """Its `trust` may have been found again since it passed."""
        if not self.trust:
            return self.metrics
        of_accept = ("accept_precision", "accept_recall")  # It may have none now.
        kept = {name: it for name, it in self.metrics.items() if not name.startswith(of_accept)}
        return kept | self.trust.metrics


class Champions(Document):
    """A track's history of promotions, as stored in its `champions.json`."""

    history: tuple[Champion, ...] = ()
    """Oldest first."""
    rolled_back: tuple[str, ...] = ()
    promotions: int = 0

    @property
    def current(self) -> Champion | None:
        return self.history[-1] if self.history else None

    @property
    def anchor(self) -> Champion | None:
        """The last champion that was a significant improvement. Candidates are compared with it
        too, so that many small losses cannot add up to a large one."""
        return self.find(self.current.anchor or self.current.id) if self.current else None

    @property
    def references(self) -> list[Champion]:
        """The models to compare a candidate with: the champion, then the anchor if it differs."""
        return list({each.id: each for each in (self.current, self.anchor) if each}.values())

    @property
    def reference_ids(self) -> list[str]:
        return [each.id for each in self.references]

    def find(self, model_id: str) -> Champion | None:
        return next((each for each in reversed(self.history) if each.id == model_id), None)

    def deletable(self, earlier: int | None) -> set[str]:
        """The ids of the models in this list whose folders may be deleted. The champion stays, with
        `earlier` champions before it, and the anchor that a rollback to each would restore."""
        kept = self.history if earlier is None else self.history[-1 - earlier :]
        needed = {each.id for each in kept} | {each.anchor for each in kept if each.anchor}
        return {*(each.id for each in self.history), *self.rolled_back} - needed

    def with_champion(self, champion: Champion) -> Self:
        """Add a promotion. A model promoted twice has one folder, so both get the same `files`."""
        earlier = (
            each.but(files=champion.files) if each.id == champion.id else each
            for each in self.history
            if (each.id, each.number) != (champion.id, champion.number)
        )
        return self.but(
            history=(*earlier, champion),
            rolled_back=tuple(each for each in self.rolled_back if each != champion.id),
            promotions=max(self.promotions, champion.number),
        )

    def with_trust(self, trust: Trust) -> Self:
        changed = (
            each.but(trust=trust) if each.id == trust.model else each for each in self.history
        )
        return self.but(history=tuple(changed))

    def store(self, home: Home, track: str) -> None:
        self.save(champions_file(home, track))


def champions_file(home: Home, track: str) -> Path:
    return home.champions(track) / "champions.json"


def tracks_with_champions(home: Home) -> list[str]:
    return sorted(file.parent.name for file in home.champions("").glob("*/champions.json"))


def note_upload(home: Home, model_id: str) -> None:
    """Before an upload. It is never deleted, so a later run knows the model as its own."""
    (home.root / "uploaded").mkdir(exist_ok=True)
    (home.root / "uploaded" / model_id).touch()


def is_known_model(home: Home, model_id: str | None) -> bool:
    known = (*home.root.glob("uploaded/*"), *home.champions("").glob("*/*"))
    return model_id in {path.name for path in known}


def champion_lock(track: str) -> str:
    return f"champion-{track}"


def model_lock(model_id: str) -> str:
    """The name of the lock that readers of a champion's folder share, and `sft gc` takes."""
    return f"model-{model_id}"


def champion_folder(home: Home, track: str, model_id: str) -> Path:
    return home.champions(track) / model_id


def intact_folder(home: Home, track: str, champion: Champion) -> Path:
    folder = champion_folder(home, track, champion.id)
    if not is_intact(folder, champion.files):
        raise Failure(
            f"The champion in {folder} is {'damaged' if folder.exists() else 'missing'}. Restore "
            f"it, or move {folder.parent} away to start again from the base model."
        )
    return folder


def read_champions(home: Home, track: str) -> Champions:
    path = champions_file(home, track)
    try:
        return Champions.load(path)
    except FileNotFoundError:
        return Champions()
    except ValueError:
        raise Failure(
            f"{path} is damaged. Restore it, or move it away to start again from the base model. "
            "The models beside it are kept either way."
        ) from None


@contextmanager
def held_champions(home: Home, track: str) -> Iterator[Champions]:
    """Read the champions, and keep `sft gc` from deleting the champion's and anchor's folders."""
    while True:
        with ExitStack() as held:
            champions = read_champions(home, track)
            for model_id in champions.reference_ids:
                held.enter_context(home.lock(model_lock(model_id), shared=True))
            if read_champions(home, track).reference_ids == champions.reference_ids:
                yield champions
                return


@contextmanager
def locked_champions(home: Home, track: str) -> Iterator[Champions]:
    """Read the champions in order to change them. No other run can until the block ends."""
    with home.lock(champion_lock(track), f"another run to publish {track}"):
        yield read_champions(home, track)
