"""YAML within stated limits. With aliases, ten lines can stand for a billion values."""

from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 32


class OverLimit(YAMLError):
    pass


def load_yaml(source: str | bytes) -> Any:
    if len(source) > MAX_BYTES:
        raise OverLimit(f"it is larger than the limit of {MAX_BYTES:,} bytes")
    _measure(source)
    return YAML(typ="safe").load(source)


def _measure(source: str | bytes) -> None:
    """Count the values as they would be with every alias written out, without building any."""
    values = characters = 0
    anchors: dict[str, tuple[int, int, int] | None] = {}
    """The values, characters and depth of each; None while it is still open."""
    inside: list[tuple[str | None, int, int]] = []
    deepest = [0]
    for event in YAML(typ="safe").parse(source):
        depth = len(inside)
        if isinstance(event, CollectionStartEvent):
            inside.append((event.anchor, values, characters))
            deepest.append(depth := depth + 1)
            anchors[event.anchor], values = None, values + 1
        elif isinstance(event, CollectionEndEvent):
            anchor, values_before, characters_before = inside.pop()
            size = (values - values_before, characters - characters_before)
            depth = deepest.pop()
            anchors[anchor or ""] = (*size, depth - len(inside))
        elif isinstance(event, ScalarEvent):
            values, characters = values + 1, characters + len(event.value)
            anchors[event.anchor] = (1, len(event.value), 0)
        elif isinstance(event, AliasEvent):
            if (known := anchors.get(event.anchor, (0, 0, 0))) is None:
                raise OverLimit(
                    f"the alias *{event.anchor} stands inside itself, and so is nested deeper "
                    f"than the limit of {MAX_DEPTH}"
                )
            values, characters, depth = values + known[0], characters + known[1], depth + known[2]
        deepest[-1] = max(deepest[-1], depth)
        if depth > MAX_DEPTH:
            raise OverLimit(f"it is nested deeper than the limit of {MAX_DEPTH}")
        if values > MAX_VALUES or characters > MAX_BYTES:
            raise OverLimit(
                f"with its aliases written out, it is over the limit of {MAX_VALUES:,} values and "
                f"{MAX_BYTES:,} characters"
            )
