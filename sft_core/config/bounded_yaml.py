"""YAML within stated limits. With aliases, ten lines can stand for a billion values."""

from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 32


class OverLimit(YAMLError):
    """The YAML is too large or too deeply nested."""


def load_yaml(source: str | bytes) -> Any:
    if len(source) > MAX_BYTES:
        raise OverLimit(f"it is larger than the limit of {MAX_BYTES:,} bytes")
    _check_expanded_size(source)
    return YAML(typ="safe").load(source)


def _check_expanded_size(source: str | bytes) -> None:
    """Count the values as they would be with every alias written out, without building any."""
    values = characters = 0
    anchors: dict[str, tuple[int, int, int] | None] = {}
    """The values, characters and depth under each YAML anchor; None until its collection ends."""
    open_collections: list[tuple[str | None, int, int]] = []
    deepest = [0]
    for event in YAML(typ="safe").parse(source):
        depth = len(open_collections)
        if isinstance(event, CollectionStartEvent):
            open_collections.append((event.anchor, values, characters))
            deepest.append(depth := depth + 1)
            anchors[event.anchor], values = None, values + 1
        elif isinstance(event, CollectionEndEvent):
            anchor, values_before, characters_before = open_collections.pop()
            size = (values - values_before, characters - characters_before)
            depth = deepest.pop()
            anchors[anchor or ""] = (*size, depth - len(open_collections))
        elif isinstance(event, ScalarEvent):
            values, characters = values + 1, characters + len(event.value)
            anchors[event.anchor] = (1, len(event.value), 0)
        elif isinstance(event, AliasEvent):
            if (known := anchors.get(event.anchor, (0, 0, 0))) is None:
                raise OverLimit(
                    f"the alias *{event.anchor} refers to itself, and so is nested deeper "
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
