"""URLs that hold a secret: a login, or a query, which may be a signature.

Each such part gives way to a placeholder as it enters, in a run's options or its recipe. So keys,
records, reports and messages never see it, and only the code that opens the URL puts it back.
"""

import hashlib
import os
from contextlib import suppress
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from typing import Any

from sft_core.base.documents import Document
from sft_core.base.locations import home_folder, map_strings
from sft_core.base.redaction import LOGINS, PLACEHOLDER, QUERIES, hide

_originals: dict[str, str] = {}


class Original(Document):
    text: str


def concealed(value: Any) -> Any:
    """The same JSON value, with a placeholder for each secret part of a URL."""
    return map_strings(value, lambda text: hide(text, (LOGINS, QUERIES), _placeholder))


def revealed(value: Any) -> Any:
    """Undoes `concealed`, of this process or of one that called `keep_originals`."""
    return map_strings(value, partial(PLACEHOLDER.sub, lambda found: _original(found[0])))


def with_sources_concealed(settings: dict[str, Any]) -> dict[str, Any]:
    """A recipe's settings. A URL in a prompt or a filter is text, and stays as it is."""
    settings = deepcopy(settings)
    validation = settings.get("validation", {})
    sources = (settings.get("data"), validation.get("reasoning"))
    for source in filter(None, (*sources, *validation.get("sets", {}).values())):
        for key in source.keys() & {"path", "splits", "split", "endpoint"}:
            source[key] = concealed(source[key])
    return settings


def keep_originals(home: Path, value: Any) -> None:
    """So that a later command can reveal this value. Only the home's owner can read them."""
    for name in _originals.keys() & PLACEHOLDER.findall(str(value)):
        _file(home, name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        Original(text=_originals[name]).save(_file(home, name))


@cache
def _placeholder(secret: str) -> str:
    # A placeholder is shown, and a quick digest would let anyone try passwords against it.
    digest = hashlib.scrypt(os.fsencode(secret), salt=b"sft", n=2**14, r=8, p=1, dklen=6)
    _originals[name := f"hidden-{digest.hex()}"] = secret
    return name


def _original(name: str) -> str:
    if name not in _originals:
        with suppress(FileNotFoundError, ValueError):
            return Original.load(_file(home_folder(), name)).text
    return _originals.get(name, name)


def _file(home: Path, name: str) -> Path:
    return home / "private-urls" / f"{name}.json"
