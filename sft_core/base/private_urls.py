"""URLs that hold a secret: a login, or a query, which may be a signature.

Each secret is replaced with a placeholder when a run's options or recipe are read. So cache keys,
records, reports and messages never contain it, and only the code that opens the URL restores it.
"""

import hashlib
import os
from contextlib import suppress
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from typing import Any

from sft_core.base.frozen import Document
from sft_core.base.locations import home_folder, map_strings
from sft_core.base.redaction import LOGINS, PLACEHOLDER, QUERIES, hide

_originals: dict[str, str] = {}


class Original(Document):
    text: str


def concealed(value: Any) -> Any:
    """The same JSON value, with a placeholder for each secret part of a URL."""
    return map_strings(value, lambda text: hide(text, (LOGINS, QUERIES), _placeholder))


def revealed(value: Any) -> Any:
    """Restore the secrets that this process concealed, or that `keep_originals` has saved."""
    return map_strings(value, partial(PLACEHOLDER.sub, lambda found: _original(found[0])))


def with_sources_concealed(settings: dict[str, Any]) -> dict[str, Any]:
    """A recipe's settings, with the URLs that it opens concealed, but not those in prompts."""
    settings = deepcopy(settings)
    data, validation = settings.get("data") or {}, settings.get("validation", {})
    named = (*data.get("sources", {}).values(), *validation.get("sets", {}).values())
    sampled = [each.get("sample") or {} for each in (data, *named) if each]
    sampled.append(data.get("critiques") or {})
    judges = (each.get("judge") for each in sampled)
    for source in filter(None, (data, validation.get("reasoning"), *named, *sampled, *judges)):
        for key in source.keys() & {"path", "splits", "split", "endpoint"}:
            source[key] = concealed(source[key])
    for section, key in (("model", "name"), ("train", "init_from"), ("publish", "to")):
        if key in (settings.get(section) or {}):
            settings[section][key] = concealed(settings[section][key])
    return settings


def keep_originals(home: Path, value: Any) -> None:
    """Save the secrets that `value` conceals, for later commands. Only this user can read them."""
    for name in _originals.keys() & PLACEHOLDER.findall(str(value)):
        _file(home, name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        Original(text=_originals[name]).save(_file(home, name))


def known_originals() -> dict[str, str]:
    """This process's own, by placeholder. A child process adds its parent's to it."""
    return _originals


@cache
def _placeholder(secret: str) -> str:
    # A placeholder is shown, and a fast hash would let anyone try passwords against it.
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
