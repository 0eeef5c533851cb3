"""What differs between two sets of settings, key by key."""

from collections.abc import Iterator
from typing import Any

from sft_core.base.errors import excerpt


def changed_keys(old: dict[str, Any], new: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """Each dotted key that differs, with its value before and after."""
    before, after = dict(_flat(old)), dict(_flat(new))
    keys = sorted(before.keys() | after.keys())
    return [(k, before.get(k), after.get(k)) for k in keys if before.get(k) != after.get(k)]


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Describe each change. A setting that `old` lacks and that is false in `new` is no change."""
    changes = changed_keys(old, new)
    return [in_words(*each) for each in changes if not (each[1] is None and each[2] is False)]


def in_words(key: str, old: Any, new: Any) -> str:
    return f"{key} changed from {excerpt(old, 40)} to {excerpt(new, 40)}"


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
