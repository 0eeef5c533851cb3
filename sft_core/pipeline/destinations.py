"""Files that a command writes for the user, outside the store. All are written through here.

sft replaces a file only if it wrote that file itself, and nobody has changed it since. It writes no
file that a recipe would read as data.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from sft_core.base.digests import digest_of, file_digest
from sft_core.base.errors import BadInput, Failure
from sft_core.base.locations import is_url, write_atomically
from sft_core.config.settings import Recipe
from sft_core.config.settings.data import SourceSettings
from sft_core.data.folders import would_read
from sft_core.store import Home
from sft_core.store.models import StoredRecipe
from sft_core.store.runs import all_runs


class Destination:
    """The file that the user named with `option`. A link stands for the file that it leads to."""

    def __init__(self, path: Path, option: str, may_replace_own: bool = True) -> None:
        self._named, self._option, self._home = path, option, Home.default()
        self._file = Path(os.path.realpath(path.expanduser()))
        receipt = self._home.root / "written" / digest_of(str(self._file))
        self._receipt = receipt if may_replace_own else None
        """Holds the digest of what sft last wrote to the file."""

    def check(self, recipes: Iterable[Recipe] = (), sources: Iterable[SourceSettings] = ()) -> None:
        """Refuse a file that must not be written. Call it before any long work. The data of every
        recipe that has run here is protected, beside that of these `recipes` and `sources`."""
        _check_is_not_read(str(self._named), self._file, self._option, recipes, sources)
        self._check_is_free()

    def write(self, text: str) -> None:
        self._check_is_free()  # Hours may have passed since `check`.
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            mode = self._file.stat().st_mode & 0o777 if self._file.exists() else 0o666
            write_atomically(self._file, text.encode(errors="backslashreplace").decode(), mode)
            if self._receipt:
                self._receipt.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._receipt, file_digest(self._file))
        except OSError as error:
            raise BadInput(f"{self._option}: {self._named} cannot be written: {error}") from None

    def _check_is_free(self) -> None:
        if self._file.exists() and not self._is_replaceable():
            why = ": sft did not write it, or it has been changed since" * bool(self._receipt)
            raise BadInput(
                f"{self._named} exists, and is left as it is{why}. "
                f"Delete it, or name another file with {self._option}."
            )

    def _is_replaceable(self) -> bool:
        """An empty file, such as `mktemp` makes, has nothing to lose."""
        with suppress(OSError):
            if self._receipt and self._file.is_file():
                is_empty = not self._file.stat().st_size
                return is_empty or self._receipt.read_text() == file_digest(self._file)
        return False


def check_is_not_data(location: str, option: str, recipes: Iterable[Recipe]) -> None:
    """For a folder or URL that is to hold a model, whose JSON files would be taken for rows."""
    file = f"{location.rstrip('/')}/config.json"
    _check_is_not_read(location, file if is_url(file) else Path(file), option, recipes, ())


def _check_is_not_read(
    name: str,
    file: Path | str,
    option: str,
    recipes: Iterable[Recipe],
    sources: Iterable[SourceSettings],
) -> None:
    """`file` is a path, or else a URL."""
    read = [(each, "this command") for each in sources]
    for recipe in (*recipes, *_last_run(Home.default())):
        read += [(each, f"the recipe {recipe.name}") for each in _sources_of(recipe)]
    places = {(it, each.format is not None): who for each, who in read for it in each.path}
    for (location, any_ending), who in places.items():
        with suppress(OSError, ValueError):  # No run can list that place, or read from it.
            if isinstance(file, Path):
                is_read = would_read(location, any_ending, file)
            else:
                is_read = file.startswith(f"{location.rstrip('/')}/")
            if is_read:
                raise BadInput(
                    f"{option}: {name} is where data is read from: {who} reads "
                    f"{location}. Name another place."
                )


def _last_run(home: Home) -> Iterator[Recipe]:
    """The recipe of each track, as it was last run."""
    runs = (run for run in reversed(all_runs(home)) if run.settings)
    for settings in {run.line or run.recipe: run.settings for run in runs}.values():
        with suppress(Failure):  # It is from a newer sft.
            yield StoredRecipe(settings or {}).settings()


def _sources_of(recipe: Recipe) -> Iterator[SourceSettings]:
    """All that a recipe reads rows from. A split that is a path counts as a source."""
    data, validation = recipe.data, recipe.validation
    for each in (data, *(source.in_place_of(data) for source in data.sources.values())):
        yield each.but(path=(*each.path, *filter(None, dict(each.splits).values())))
    for scored in filter(None, (*validation.sets.values(), validation.reasoning)):
        yield scored.in_place_of(data)
