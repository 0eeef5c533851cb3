"""The text of a first recipe, with its comments."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from sft_core.base.errors import excerpt, listing
from sft_core.commands.init.holdout import NEEDED, SHARES, Holdout, holdout_for
from sft_core.commands.init.roles import Reading
from sft_core.config.recipe import FILL_IN
from sft_core.data.folders import SPLIT_WORDS
from sft_core.data.formats.cells import plain_name
from sft_core.data.nesting import flattened

_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MOST_SHOWN = 8
_PURPOSES = {
    "cot-verify": "a verifier, which says whether a solution is right",
    "quirky": "a classifier, which answers in one token",
    "chat": "a model that learns to write the responses",
}


def recipe_text(readings: Mapping[str, Reading], file: Path) -> str:
    kinds = {each.kind for each in readings.values()}
    parent = "quirky" if "statement" in kinds else "chat"
    parent = "cot-verify" if kinds & {"graded", "verdict"} else parent
    lines = [f"extends: {parent}  # It trains {_PURPOSES[parent]}."]
    if slug(file.stem) != file.stem:
        lines.append(f"name: {_yaml(slug(file.stem))}")
    lines += ["", "model:", f"  name: {_SMALL_MODEL}  # It runs on a CPU. Put your own here."]
    rows = (row for each in readings.values() for row in each.sample.rows)
    if any(row.get("tools") not in (None, "", "[]", []) for row in rows):
        lines.append(
            "  # Some rows have tools. To train on those, name a model that can call tools."
        )
    lines += ["", "data:"]
    if len(readings) > 1:
        lines.append("  sources:")
    for name, reading in readings.items():
        own = list(_source(reading, file.parent, parent))
        if len(readings) > 1:
            weight = "weight: 1  # How often an epoch sees each of its rows."
            if _is_test(name):
                weight = f"weight: {FILL_IN}  # Test files go in validation.sets."
            own = [f"  {_yaml(name)}:", *(f"    {line}" for line in (*own, weight))]
        lines += [f"  {line}" for line in own]
    trained = (each for name, each in readings.items() if len(readings) == 1 or not _is_test(name))
    lines += [f"  {line}" for line in _holdout(holdout_for(trained))]
    if parent == "chat":
        lines.append("  train_on: response  # The prompts carry no loss.")
    return "\n".join(lines) + "\n"


def slug(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name).strip("-") or "data"


def _is_test(name: str) -> bool:
    return not (set(SPLIT_WORDS) - {"train"}).isdisjoint(re.split("[-_]", name.lower()))


def _holdout(holdout: Holdout) -> Iterator[str]:
    share, held_out, groups, is_given = holdout
    needs = f"the gate needs {NEEDED} held-out questions (gate.min_groups)"
    if held_out < NEEDED:
        has = (
            f"the validation split has {held_out}"
            if is_given
            else f"{groups} are too few to spare them"
        )
        yield f"# No model can be promoted yet: {needs},"
        yield f"# and {has}. Add data, or promote a run's model by hand with `sft promote`."
    elif share > SHARES[0]:
        yield f"# About {held_out} of {groups:,}, as {needs}."
    yield f"holdout: {share:g}  # The share of questions to validate on."


def _source(reading: Reading, folder: Path, parent: str) -> Iterator[str]:
    settings, rows = reading.sample
    [path] = settings.path
    yield f"path: {_yaml(_from(folder, path))}"
    for key in ("config", "encoding"):
        if (value := getattr(settings, key)) not in (None, "utf-8"):
            yield f"{key}: {_yaml(value)}"
    if settings.records:
        yield f"records: {_yaml(settings.records)}  # Where the rows are in the file (JMESPath)."
    if FILL_IN in reading.columns.values():
        yield f"# Replace each {FILL_IN} with the name of a column. The first row has:"
        cells = list(flattened(rows[0]).items())[: 3 * _MOST_SHOWN]
        yield from (f"#   {excerpt(name)}: {excerpt(cell)}" for name, cell in cells)
    elif reading.unused:
        yield f"# Not used: {listing(reading.unused, _MOST_SHOWN)}. Every response is trained on."
    if reading.columns:
        roles = ", ".join(f"{role}: {_yaml(name)}" for role, name in reading.columns.items())
        yield f"columns: {{{roles}}}"
    if reading.possible_labels is not None:
        yield from _label(reading, reading.possible_labels)
    if reading.kind == "plain" and parent == "cot-verify":
        yield "verdict: false  # These rows have no label, and are trained as they are."


def _label(reading: Reading, possible: Mapping[str, Counter[str]]) -> Iterator[str]:
    rows = reading.sample.rows
    what = "statement is true" if reading.kind == "statement" else "solution is right"
    key, value, example = "label", f"an expression that is true where the {what}", "COLUMN == -1"
    if reading.kind == "plain":
        key, value, example = "where", "a filter for the rows to learn from", "{COLUMN: [true]}"
    yield f"# Replace {FILL_IN} with {value},"
    yield f"# such as {example}. In {len(rows):,} rows, these columns may tell:"
    for name, values in list(possible.items())[:_MOST_SHOWN]:
        shown = [f"{_value(each)} ({count:,}×)" for each, count in values.most_common(_MOST_SHOWN)]
        more = f" and {len(values) - _MOST_SHOWN:,} more" if len(values) > _MOST_SHOWN else ""
        path = [name] if any(name in row for row in rows) else name.split(".")
        called = _variable(*path) if key == "label" else excerpt(name)
        yield f"#   {called}: {', '.join(shown)}{more}"
    yield "# If the rows have no label, run `sft init` again with --plain."
    yield f"{key}: {FILL_IN}"


def _variable(column: str, *keys: str) -> str:
    """How an expression refers to a column, or to what is inside it."""
    if plain_name(column).isidentifier() and all(key.isidentifier() for key in keys):
        return ".".join((plain_name(column), *keys))
    return "row" + "".join(f"[{key!r}]" for key in (column, *keys))


def _value(text: str) -> str:
    is_bare = re.fullmatch(r"-?[0-9.]+|true|false", text)
    return text if is_bare else excerpt(text, 32) if text else "none"


def _from(folder: Path, path: str) -> str:
    """A local path as a recipe in `folder` names it: relative, if that is shorter."""
    if not path.startswith("/"):
        return path
    relative = os.path.relpath(path, folder.resolve())
    return min(f"./{relative}" if relative.startswith("~") else relative, path, key=len)


def _yaml(text: str) -> str:
    is_word = text.lower() in ("true", "false", "null")
    is_plain = re.fullmatch(r"([A-Za-z_/]|\.\./)[\w./-]*", text) and not is_word
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())
