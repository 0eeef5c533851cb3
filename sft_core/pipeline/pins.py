"""Pins: the exact versions of a run's data and models. A retry keeps them, even if newer exist.

A long list of files changes little from night to night, so it is stored in chunks that runs share.
"""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import Field

from sft_core.base.digests import digest_of
from sft_core.base.errors import BadInput
from sft_core.base.frozen import Document
from sft_core.base.locations import moved
from sft_core.config.recipe import Resolved
from sft_core.config.settings import DataSettings, Recipe
from sft_core.config.settings.data import NamedSource
from sft_core.config.settings.validation import ScoredSource
from sft_core.data.pinning import FilePin, Pin, pin_sources, revision_of
from sft_core.data.source import Mix, Source, errors_under
from sft_core.evaluation.gate import check_benchmark_names
from sft_core.inference.interface import TaskPin
from sft_core.inference.jobs import pin_tasks
from sft_core.model.files import pin_model, read_chat_template
from sft_core.objectives import reads_pairs, step_reading
from sft_core.pipeline.model_refs import GeneratorPin, ModelResolver, Parent
from sft_core.store import Home
from sft_core.store.models import ModelPin, Start

log = logging.getLogger(__name__)

PINS = "pins.json"
LONG_LIST = 100
"""A list with more files than this is stored in chunks, and is cut short in a run's record."""

_USUAL_CHUNK = 128
_NAMED_SOURCES = 30


class Pins(Document):
    format: int = 2
    """Format 1 is the same, without `chunks`."""
    asked_for: str
    """A digest of the settings that were resolved. If they change, the run pins again."""
    data: tuple[Pin, ...]
    sources: dict[str, tuple[Pin, ...]] = {}
    """Those of `data.sources`, in which case `data` is empty."""
    model: ModelPin
    chat_template: str | None
    start: Start | None = None
    parent: Parent | None = Field(default=None, exclude_if=lambda parent: parent is None)
    sets: dict[str, tuple[Pin, ...]] = {}
    problems: tuple[Pin, ...] = ()
    generators: dict[str, GeneratorPin] = {}
    """The models of each source's `sample`."""
    benchmarks: dict[str, TaskPin] = {}
    chunks: dict[str, tuple[str, ...]] = {}
    """On disk, the names of the chunks that hold each long list of files."""

    @property
    def data_revisions(self) -> dict[str, str]:
        """The version of each data file. Past the first few, one digest stands for the rest."""
        revisions = [
            (each.location, revision_of(each))
            for pins in (self.data, *self.sources.values())
            for each in pins
        ]
        named, rest = revisions[:_NAMED_SOURCES], revisions[_NAMED_SOURCES:]
        return dict(named) | ({f"{len(rest):,} more files": digest_of(rest)} if rest else {})

    @property
    def data_bytes(self) -> int | None:
        """The size of the data's files. That of a Hub dataset is not known."""
        pins = [each for own in (self.data, *self.sources.values()) for each in own]
        files = [each for each in pins if isinstance(each, FilePin)]
        return sum(each.size for each in files) if len(files) == len(pins) else None

    def data_source(self, recipe: Recipe) -> Source | Mix:
        named = (name for each in recipe.validation.slice_by for name in (each.column, each.label))
        kept = tuple(sorted(set(filter(None, named))))
        members = tuple(
            _read(recipe, each.in_place_of(recipe.data), self.sources[name], f"data.sources.{name}")
            for name, each in recipe.data.sources.items()
        )
        source = Mix(members=members) if members else _read(recipe, recipe.data, self.data)
        return source.each_but(kept_columns=kept)

    def set_sources(self, recipe: Recipe) -> dict[str, Source]:
        sets = recipe.validation.sets
        return {
            name: _source(recipe, f"sets.{name}", sets[name], pins)
            for name, pins in self.sets.items()
        }

    def problem_source(self, recipe: Recipe) -> Source | None:
        if not (reasoning := recipe.validation.reasoning):
            return None
        source = _source(recipe, "reasoning", reasoning, self.problems)
        return source.but(max_rows=reasoning.max_rows, prompt_variables=(), pairs=None, steps=None)

    def store(self, home: Home, file: Path) -> None:
        fields = self.model_dump(mode="json")
        chunks = {}
        for name, files in _file_lists(fields).items():
            if len(files) > LONG_LIST:
                chunks[name] = _store_list(home.file_lists, files)
                files.clear()
        Pins.model_validate(fields | {"chunks": chunks}).save(file)

    @classmethod
    def stored(cls, home: Home, file: Path) -> "Pins | None":
        try:
            fields = cls.load(file).model_dump(mode="json", exclude={"format"})
            for name, chunks in fields.pop("chunks").items():
                _file_lists(fields)[name].extend(_load_list(home.file_lists, chunks))
        except (OSError, ValueError, KeyError):
            return None
        if start := fields["start"]:
            start["model"]["name"] = str(home.relocated(Path(start["model"]["name"])))
        return cls.model_validate(fields)


def pin_all(home: Home, resolved: Resolved) -> Pins:
    recipe, pins = resolved.recipe, pin(resolved.recipe)
    sets, reasoning = recipe.validation.sets, recipe.validation.reasoning
    models = ModelResolver(home, resolved)
    return pins.but(
        start=models.pin_start(pins.model),
        parent=models.pin_parent(),
        generators=models.pin_generators(pins.model),
        sets={
            name: _pin_source(recipe, f"validation.sets.{name}", each)
            for name, each in sets.items()
        },
        problems=_pin_source(recipe, "validation.reasoning", reasoning) if reasoning else (),
        benchmarks=_pin_benchmarks(recipe),
    )


def pin(recipe: Recipe) -> Pins:
    """Pin only what the data steps need: the training data and the base model."""
    return Pins(
        asked_for=asked_for(recipe),
        data=pin_sources(recipe.data),
        sources={
            name: _pin_source(recipe, f"data.sources.{name}", each)
            for name, each in recipe.data.sources.items()
        },
        chat_template=read_chat_template(recipe.model),
        model=pin_model(recipe.model),
    )


def pin_set(recipe: Recipe, name: str, settings: ScoredSource) -> Source:
    """One of `validation.sets` alone, which needs neither the training data nor the model."""
    pins = _pin_source(recipe, f"validation.sets.{name}", settings)
    return _source(recipe, f"sets.{name}", settings, pins)


def saved_pins(
    home: Home, file: Path, recipe: Recipe, move: tuple[Path, Path] | None = None
) -> Pins | None:
    """The pins of an earlier attempt, unless the recipe now names other sources. If the project's
    folder has moved since, `move` has its old place and its new one."""
    if not (pins := Pins.stored(home, file)):
        return None
    if move and pins.asked_for == digest_of(moved(_pinned_settings(recipe), *move[::-1])):
        return Pins(**moved(pins.model_dump(mode="json"), *move)).but(asked_for=asked_for(recipe))
    return pins if pins.asked_for == asked_for(recipe) else None


def asked_for(recipe: Recipe) -> str:
    """A digest of the settings that pinning resolves."""
    return digest_of(_pinned_settings(recipe))


def _pinned_settings(recipe: Recipe) -> dict[str, Any]:
    location = {"path", "revision", "config", "format"}
    source = location | {"encoding", "split"}
    own = dict.fromkeys((*location, "splits"), True) | {"sample": {"models"}}
    data: dict[str, Any] = own | {"critiques": {"models"}}
    data |= {"sources": {"__all__": own}} if recipe.data.sources else {}
    sections = {
        "model": {"name", "revision", "chat_template"},
        "data": data,
        "train": {"init_from", "incremental"},
        "validation": {
            "sets": {"__all__": source},
            "reasoning": source,
            "benchmarks": {"__all__": {"task"}},
        },
    }
    settings = recipe.model_dump(mode="json", include=sections)  # type: ignore[arg-type]
    generating = recipe.data.generating.values()
    remote = [name for own in generating for name in own.models if own.is_remote(name)]
    return settings | ({"not pinned": remote} if remote else {})


def _pin_benchmarks(recipe: Recipe) -> dict[str, TaskPin]:
    if not (recipe.validation.benchmarks and recipe.faces_gate):
        return {}
    if not find_spec("lm_eval"):
        raise BadInput("validation.benchmarks: lm-eval is not installed. pip install lm-eval")
    log.info("Loading the tasks of validation.benchmarks")
    pins = pin_tasks(recipe.validation.benchmarks)
    check_benchmark_names(recipe.gate, pins)
    return pins


def _pin_source(
    recipe: Recipe, section: str, source: ScoredSource | NamedSource
) -> tuple[Pin, ...]:
    with errors_under(section):
        return pin_sources(source.in_place_of(recipe.data))


def _source(recipe: Recipe, key: str, settings: ScoredSource, pins: tuple[Pin, ...]) -> Source:
    source = _read(recipe, settings.in_place_of(recipe.data), pins, f"validation.{key}")
    steps = source.steps and source.steps.but(labels="any")
    return source.but(split=settings.split, steps=steps)


def _read(
    recipe: Recipe, data: DataSettings, pins: tuple[Pin, ...], section: str | None = None
) -> Source:
    """The source of `data`, as the recipe's objective reads it."""
    source = Source.of(data, pins, section)
    return source.but(pairs=reads_pairs(recipe) or None, steps=step_reading(recipe, data))


def _file_lists(fields: dict[str, Any]) -> dict[str, list[Any]]:
    named = {
        f"{kind}.{name}": files
        for kind in ("sets", "sources")
        for name, files in fields[kind].items()
    }
    return {"data": fields["data"], "problems": fields["problems"], **named}


class _Chunk(Document):
    entries: list[Any]


def _store_list(folder: Path, entries: Sequence[Any]) -> tuple[str, ...]:
    """Store the chunks that `folder` lacks, and return the names of all the list's chunks."""
    # An entry's own hash decides whether a chunk ends with it, so a new entry changes one chunk.
    hashes = (int(digest_of(entry), 16) for entry in entries)
    ends = [end for end, number in enumerate(hashes, start=1) if number % _USUAL_CHUNK == 0]
    names = []
    for start, end in pairwise(sorted({0, *ends, len(entries)})):
        chunk = list(entries[start:end])
        names.append(name := digest_of(chunk))
        if not (folder / f"{name}.json").exists():
            _Chunk(entries=chunk).save(folder / f"{name}.json")
    return tuple(names)


def _load_list(folder: Path, names: Sequence[str]) -> list[Any]:
    return [entry for name in names for entry in _Chunk.load(folder / f"{name}.json").entries]
