"""`sft init`: a first recipe for some data files, with comments on what is left to decide."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pandas as pd

from sft_core.base.errors import BadInput, excerpt, listing
from sft_core.base.locations import made_absolute
from sft_core.commands.column_roles import (
    Reading,
    reading_of,
    sample_of,
    step_reading_of,
    step_source,
)
from sft_core.config.recipe import FILL_IN, built_in_names
from sft_core.config.settings import DataSettings, GateSettings
from sft_core.config.settings.data import VERIFIER_PROMPT
from sft_core.data.file_rows import FileRows, group_of
from sft_core.data.folders import SPLIT_WORDS
from sft_core.data.formats.cells import flattened, plain_name
from sft_core.data.pinning import fetch, list_files, pin_sources
from sft_core.data.source import Source
from sft_core.data.split import is_held_out
from sft_core.data.tables import Row
from sft_core.objectives.ready_made import frame_of
from sft_core.pipeline.destinations import Destination

_NEEDED = GateSettings().min_groups
_SHARES = tuple(percent / 100 for percent in range(10, 55, 5))
# A few held-out rows may yet turn out to be too long, or to be repeats.
_WANTED = _NEEDED + 5
_PLENTY = 2000

_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MOST_SHOWN = 8
_PURPOSES = {
    "cot-verify": "a verifier, which says whether a solution is right",
    "step-verify": "a verifier that names the first wrong step",
    "critic": "a verifier that writes a critique before its verdict",
    "quirky": "a classifier, which answers in one token",
    "chat": "a model that learns to write the responses",
}
_OWN_LINES = {
    "chat": ["  train_on: response  # The prompts carry no loss."],
    "critic": ["  critiques: null  # The rows have their own, so no teacher is asked."],
}
"""Where a drafted recipe's `data` differs from that of the built-in one."""
_AGAINST_JUNK = (
    "  junk: 0.1  # Adds a tenth more rows, which solve nothing and are labelled wrong.",
    "",
    "gate:",
    "  max: {probes.junk: 0.05}  # A verifier that accepts more junk than this is not promoted.",
)
_WITHOUT_JUNK = (
    "  # sft cannot tell where the solution is in these prompts. To train against junk, and to",
    "  # test for it, set prompt_template to their words, and then junk: 0.1.",
)
_ENOUGH_FOR_A_FRAME = 10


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
    samples = list(map(sample_of, settings))
    readings = [] if plain else list(filter(None, map(step_reading_of, samples)))
    if len(readings) < len(samples):  # A step verifier takes no other rows.
        readings = [reading_of(each, plain) for each in samples]
    destination.write(_recipe_text(dict(zip(names, readings, strict=True)), out.absolute()))
    return out


def _names(locations: Sequence[str]) -> list[str]:
    names: list[str] = []
    for location in locations:
        name = stem = _slug(PurePosixPath(location.partition("?")[0]).name.partition(".")[0])
        number = 1
        while name in names:
            name = f"{stem}-{(number := number + 1)}"
        names.append(name)
    return names


def _slug(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name).strip("-") or "data"


def _recipe_text(readings: Mapping[str, Reading], file: Path) -> str:
    kinds = {each.kind for each in readings.values()}
    parent = "quirky" if "statement" in kinds else "chat"
    parent = "cot-verify" if kinds & {"graded", "verdict"} else parent
    parent = "step-verify" if "stepwise" in kinds else parent
    parent = "critic" if all(each.has_critiques for each in readings.values()) else parent
    lines = [f"extends: {parent}  # It trains {_PURPOSES[parent]}."]
    if _slug(file.stem) != file.stem:
        lines.append(f"name: {_yaml(_slug(file.stem))}")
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
        own = list(_source_lines(reading, file.parent, parent))
        if len(readings) > 1:
            weight = "weight: 1  # How often an epoch sees each of its rows."
            if _is_test(name):
                weight = f"weight: {FILL_IN}  # Test files go in validation.sets."
            own = [f"  {_yaml(name)}:", *(f"    {line}" for line in (*own, weight))]
        lines += [f"  {line}" for line in own]
    trained = (each for name, each in readings.items() if len(readings) == 1 or not _is_test(name))
    holdout = _holdout_for(trained)
    lines += [f"  {line}" for line in _holdout_lines(holdout)]
    if parent == "cot-verify":
        can_probe = any(_has_solutions(each, holdout) for each in readings.values())
        lines += _AGAINST_JUNK if can_probe else _WITHOUT_JUNK
    return "\n".join([*lines, *_OWN_LINES.get(parent, ())]) + "\n"


def _has_solutions(reading: Reading, holdout: "_Holdout") -> bool:
    """Whether sft can put junk in their place. A frame shows only in several questions' prompts."""
    if reading.kind != "verdict":
        return reading.kind == "graded"
    examples = [row.example for _, row in islice(_rows(reading), _PLENTY)]
    return holdout.held_out >= _ENOUGH_FOR_A_FRAME and bool(frame_of(examples, VERIFIER_PROMPT))


def _is_test(name: str) -> bool:
    return not (set(SPLIT_WORDS) - {"train"}).isdisjoint(re.split("[-_]", name.lower()))


def _source_lines(reading: Reading, folder: Path, parent: str) -> Iterator[str]:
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
        yield from _label_lines(reading, reading.possible_labels)
    if reading.first_errors:
        yield from _first_step_lines(reading.first_errors)
    if reading.kind == "plain" and parent == "cot-verify":
        yield "verdict: false  # These rows have no label, and are trained as they are."


def _label_lines(reading: Reading, possible: Mapping[str, Counter[str]]) -> Iterator[str]:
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


def _first_step_lines(values: Counter[str]) -> Iterator[str]:
    """Even a 0 does not tell, as some files write it for no error."""
    least = sorted(values, key=lambda value: (len(value.lstrip("-")), value))[: _MOST_SHOWN // 2]
    shown = ", ".join(f"{_value(each)} ({values[each]:,}×)" for each in least)
    yield f"# Replace {FILL_IN} with 0 or 1: the number that these rows give the first step."
    yield f"# ProcessBench counts from 0. These rows have {shown}."
    yield f"first_step: {FILL_IN}"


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


class _Holdout(NamedTuple):
    """The share of the data to hold out, so that the gate can promote a model."""

    share: float
    held_out: int
    """How many groups that gives."""
    groups: int | None
    """How many there are. None if there are plenty, and not all were counted."""
    is_given: bool = False
    """Whether the data has a validation split, so that the share has no bearing."""


def _holdout_for(readings: Iterable[Reading]) -> _Holdout:
    """The smallest share that is enough. In a mix, the gate judges on the rows with a label."""
    readings = list(readings)
    judged = [each for each in readings if each.kind != "plain"] or readings
    found: dict[str, set[int]] = {"train": set(), "holdout": set(), "by_hash": set()}
    for side, group in (pair for each in judged for pair in _groups(each)):
        found[side].add(group)
        if len(found["by_hash"]) == _PLENTY:
            return _Holdout(_SHARES[0], round(_PLENTY * _SHARES[0]), None)
    groups = pd.Series(list(found["by_hash"] - found["holdout"]), dtype="uint64")
    held = {
        share: len(found["holdout"]) + int(is_held_out(groups, share).sum()) for share in _SHARES
    }
    # If none is enough, the run should at least have some groups to report on.
    enough = (it for least in (_WANTED, _NEEDED, 2, 0) for it in _SHARES if held[it] >= least)
    share = next(enough)
    return _Holdout(share, held[share], len(set().union(*found.values())), is_given=groups.empty)


def _groups(reading: Reading) -> Iterator[tuple[str, int]]:
    """Each row's group, after its side as `_rows` gives it."""
    is_read = False
    for side, row in _rows(reading):
        is_read = True
        yield side, row.group
    if not is_read:  # Its columns are not known yet, so each row is taken for a group.
        yield from (("by_hash", group_of(str(row))) for row in reading.sample.rows)


def _rows(reading: Reading) -> Iterator[tuple[str, Row]]:
    """Each row, after the side that its file is on, or `by_hash` if it may be on either."""
    settings = reading.sample.settings
    lacks_label = reading.possible_labels is not None and reading.kind != "plain"
    settings = settings.but(columns=reading.columns, label="true" if lacks_label else None)
    is_steps = reading.kind == "stepwise"
    source = step_source(settings) if is_steps else Source.of(settings, pin_sources(settings))
    with TemporaryDirectory() as scratch, suppress(BadInput):  # `sft preview` will say why.
        sides = {file.side for file in list_files(source.pins, Path(scratch))}
        for index, file in enumerate(fetch(source.pins, Path(scratch))):
            for row in FileRows(source, file, index):
                if isinstance(row, Row):
                    yield file[2] if "holdout" in sides else "by_hash", row


def _holdout_lines(holdout: _Holdout) -> Iterator[str]:
    share, held_out, groups, is_given = holdout
    needs = f"the gate needs {_NEEDED} held-out questions (gate.min_groups)"
    if held_out < _NEEDED:
        has = (
            f"the validation split has {held_out}"
            if is_given
            else f"{groups} are too few to spare them"
        )
        yield f"# No model can be promoted yet: {needs},"
        yield f"# and {has}. Add data, or promote a run's model by hand with `sft promote`."
    elif share > _SHARES[0]:
        yield f"# About {held_out} of {groups:,}, as {needs}."
    yield f"holdout: {share:g}  # The share of questions to validate on."
