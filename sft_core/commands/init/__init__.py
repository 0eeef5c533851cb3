"""`sft init`: a first recipe for some data files."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from sft_core.base.errors import BadInput
from sft_core.base.locations import made_absolute
from sft_core.commands.init.drafting import recipe_text, slug
from sft_core.commands.init.roles import reading_of
from sft_core.commands.init.sampling import sample_of
from sft_core.config.recipe import built_in_names
from sft_core.config.settings import DataSettings
from sft_core.pipeline.destinations import Destination


def write_recipe(
    files: Sequence[str], out: Path | None, plain: bool, encoding: str, sheet: str | None
) -> Path:
    """With `plain`, no column is taken for a possible label."""
    locations = list(dict.fromkeys(made_absolute(file, Path.cwd()) for file in files))
    names = _names(locations)
    out = out or Path(f"{'my-' * (names[0] in built_in_names())}{names[0]}.yaml")
    out = out.expanduser()
    try:
        settings = [
            DataSettings(path=(each,), encoding=encoding, config=sheet) for each in locations
        ]
    except ValueError:
        raise BadInput(f"--encoding {encoding!r} is unknown. Try cp1252 or utf-16.") from None
    (destination := Destination(out, "--out", may_replace_own=False)).check(sources=settings)
    readings = [reading_of(sample_of(each), plain) for each in settings]
    destination.write(recipe_text(dict(zip(names, readings, strict=True)), out.absolute()))
    return out


def _names(locations: Sequence[str]) -> list[str]:
    names: list[str] = []
    for location in locations:
        name = stem = slug(PurePosixPath(location.partition("?")[0]).name.partition(".")[0])
        number = 1
        while name in names:
            name = f"{stem}-{(number := number + 1)}"
        names.append(name)
    return names
