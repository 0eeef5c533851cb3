"""Writes `docs/settings.md` from the types in the `settings` package."""

import json
from collections.abc import Iterator
from typing import Any

from sft_core.config.settings import Recipe
from sft_core.config.settings.data import CritiqueSettings
from sft_core.reports import markdown

_INTRODUCTION = """\
# Settings

<!-- Generated from sft_core/config/settings/ by `make docs`. -->

Set these in a recipe file, with `--set KEY=VALUE`, or in a deployment's `overrides`. The defaults
are those of a recipe that extends nothing; the built-in recipes change some of them. `null` lifts
a limit. A file may also hold `extends` and `demo`, which [Recipes](recipes.md) explains.
"""
_CRITIQUES = (
    "A critic's [teachers](verifiers.md#teachers). The keys of `data.sample`, but for these."
)
_OF_CRITIQUES = CritiqueSettings.__annotations__
_TYPES = {"string": "text", "boolean": "true, false", "array": "list", "object": "mapping"}


def settings_reference() -> str:
    schema = Recipe.model_json_schema()
    sections: dict[str, list[list[str]]] = {}
    for row in _rows(schema, schema["$defs"], ""):
        sections.setdefault(row[0].strip("`").split(".")[0], []).append(row)
    header = ("Key", "Takes", "Default", "Meaning")
    tables = (f"\n## {name}\n\n{markdown.table(header, rows)}\n" for name, rows in sections.items())
    return _INTRODUCTION + "".join(tables)


def _rows(section: dict[str, Any], types: dict[str, Any], prefix: str) -> Iterator[list[str]]:
    for name, field in section["properties"].items():
        kind = field.get("anyOf", [field])[0]
        if prefix + name == "data.sources.NAME.sample":
            yield [f"`{prefix}{name}`", "mapping", "`null`", "The same keys as `data.sample`."]
            continue
        if prefix + name == "data.critiques":
            yield [f"`{prefix}{name}`", "mapping", "`null`", _CRITIQUES]
            rows = _rows(types["CritiqueSettings"], types, f"{prefix}{name}.")
            yield from (row for row in rows if row[0].strip("`").split(".", 2)[-1] in _OF_CRITIQUES)
            continue
        if "$ref" in kind:
            yield from _rows(types[kind["$ref"].rpartition("/")[2]], types, f"{prefix}{name}.")
            continue
        default = f"`{json.dumps(field['default'])}`" if "default" in field else "required"
        yield [f"`{prefix}{name}`", _takes(kind), default, field["description"]]
        if entry := _entry_type(kind):
            yield from _rows(types[entry], types, f"{prefix}{name}.NAME.")


def _entry_type(kind: dict[str, Any]) -> str | None:
    """The name of the type of a mapping's values, if they are settings themselves."""
    for entry in kind.get("patternProperties", {}).values():
        return entry["$ref"].rpartition("/")[2]
    return None


def _takes(kind: dict[str, Any]) -> str:
    if values := kind.get("items", kind).get("enum", [kind["const"]] if "const" in kind else []):
        return ("any of " if "items" in kind else "") + ", ".join(f"`{value}`" for value in values)
    return _TYPES.get(kind["type"], kind["type"])


if __name__ == "__main__":
    print(settings_reference(), end="")
