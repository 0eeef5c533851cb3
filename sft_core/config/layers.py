"""Layers of settings: reading one from YAML, merging them, and saying how two differ.

A layer is the settings of one recipe file, or a run's options, before they are validated.
"""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent

from sft_core.base.errors import BadInput, excerpt
from sft_core.base.locations import is_url, made_absolute
from sft_core.config.settings.data import CHAMPION_OF
from sft_core.config.settings.train import CHAMPION
from sft_core.config.settings.types import listed
from sft_core.config.settings.validation import TASK_FILES

Layer = dict[str, Any]
Keys = tuple[str, ...]

# With aliases, ten lines of YAML can stand for a billion values.
MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 32

_PATH, _SOURCES = ("data", "path"), ("data", "sources")
_BENCHMARKS = ("validation", "benchmarks")
_SPLITS = (("splits", "train"), ("splits", "validation"))
_TO = ("publish", "to")
_PATH_KEYS = (("model", "name"), ("model", "chat_template"), ("train", "hostfile"))
# These belong to one location, so they are dropped when a later layer names another.
_OF_A_LOCATION = ("revision", "config", "splits")


class OversizedYaml(YAMLError):
    """The YAML is too large or too deeply nested."""


class _PathOrName(str):
    """A generator as an absolute path. A later layer may yet say that it is a name at a server."""

    written: str


def load_yaml(source: str | bytes) -> Any:
    if len(source) > MAX_BYTES:
        raise OversizedYaml(f"it is larger than the limit of {MAX_BYTES:,} bytes")
    _check_expanded_size(source)
    return YAML(typ="safe").load(source)


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> Layer:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge(base[key], value) if both else value
    return merged


def nest(keys: Sequence[str], value: Any) -> Layer:
    return reduce(lambda inner, key: {key: inner}, reversed(keys), value)


def value_at(layer: Any, keys: Keys) -> Any:
    for key in keys:
        layer = layer.get(key) if isinstance(layer, dict) else None
    return layer


def overlay(base: Layer, over: Layer) -> Layer:
    """Merge a later layer over an earlier one, less what the later one has made obsolete."""
    if value_at(over, _PATH) and value_at(over, _SOURCES):
        raise BadInput("data.path and data.sources are both set. Keep one of them.")
    if value_at(over, _PATH):
        base = _without(base, ("data",), ("sources",))
    elif value_at(over, _SOURCES) and value_at(base, _PATH):
        base = _without(base, ("data",), ("path", "sample", *_OF_A_LOCATION))
    paths = ((*source, "path") for source in _named(over, _SOURCES))
    for keys in (("model", "name"), _PATH, *paths):
        old, new = value_at(base, keys), value_at(over, keys)
        if old and new and old != new:
            base = _without(base, keys[:-1], _OF_A_LOCATION)
            # It says how the former model was trained. Another may well overflow in float16.
            if value_at(base, (*keys[:-1], "dtype")) == "float16_on_gpu":
                base = _without(base, keys[:-1], ("dtype",))
    return merge(base, over)


def with_absolute_paths(layer: Layer, folder: Path) -> Layer:
    def absolute(value: Any) -> Any:
        if isinstance(value, list):
            return [absolute(item) for item in value]
        if str(value).startswith(CHAMPION_OF):
            recipe = value.removeprefix(CHAMPION_OF)
            is_file = recipe.endswith((".yaml", ".yml"))
            return CHAMPION_OF + (str((folder / recipe).resolve()) if is_file else recipe)
        return made_absolute(value, folder) if isinstance(value, str) and value else value

    if isinstance(to := value_at(layer, _TO), str) and to and not is_url(to):
        layer = merge(layer, nest(_TO, absolute(to if to[0] in "/~" else f"./{to}")))  # No Hub id.
    trained = list(_named(layer, _SOURCES))
    named = [*trained, ("validation", "reasoning"), *_named(layer, ("validation", "sets"))]
    for keys in named:  # Expand a bare path, so that a later layer can merge settings into it.
        if isinstance(path := value_at(layer, keys), str | list):
            layer = merge(layer, nest(keys, {"path": path}))

    paths: list[Keys] = [*_PATH_KEYS, _PATH, *((*source, "path") for source in named)]
    splits = ((*source, *split) for source in (("data",), *trained) for split in _SPLITS)
    # A split's name is not a path, even if a folder called `train` exists here.
    paths += [keys for keys in splits if not str(value_at(layer, keys)).isidentifier()]
    if value_at(layer, ("train", "init_from")) != CHAMPION:
        paths.append(("train", "init_from"))
    for keys in paths:
        if (value := value_at(layer, keys)) is not None:
            layer = merge(layer, nest(keys, absolute(value)))
    sampled = _samples(layer)
    for keys in sampled:
        if (models := value_at(layer, (*keys, "models"))) is not None:
            found = [_noting(absolute(each), each) for each in listed(models)]
            layer = merge(layer, nest(keys, {"models": found}))
        file, _, function = str(value_at(layer, (*keys, "grader"))).rpartition(":")
        if file.endswith(".py"):
            grader = f"{os.path.normpath(folder / Path(file).expanduser())}:{function}"
            layer = merge(layer, nest(keys, {"grader": grader}))
    for keys in ((*section, "serve") for section in (*sampled, ("validation", "reasoning"))):
        if isinstance(command := value_at(layer, keys), str):
            layer = merge(layer, nest(keys, _with_absolute_files(command, folder)))
    return _with_named_benchmarks(layer, folder)


def with_served_names(settings: Layer) -> Layer:
    """The merged settings, with a chat endpoint's models as they were written. Such a name may look
    like a path, as `qwen3:8b` or `model.gguf` does."""
    for keys in _samples(settings):
        own = value_at(settings, keys)
        if own.get("api") == "chat" and own.get("endpoint") and isinstance(own.get("models"), list):
            names = [getattr(each, "written", each) for each in own["models"]]
            settings = merge(settings, nest(keys, {"models": names}))
    return settings


def sources_of(settings: Layer) -> list[Any]:
    """The model and the data as they were written, which tell a side run from the recipe's own."""
    sections = (("data",), *_named(settings, _SOURCES))
    keys = [(*section, *key) for section in sections for key in (("path",), *_SPLITS, ("config",))]
    return [value_at(settings, each) for each in (("model", "name"), *keys)]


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
                raise OversizedYaml(
                    f"the alias *{event.anchor} refers to itself, and so is nested deeper "
                    f"than the limit of {MAX_DEPTH}"
                )
            values, characters, depth = values + known[0], characters + known[1], depth + known[2]
        deepest[-1] = max(deepest[-1], depth)
        if depth > MAX_DEPTH:
            raise OversizedYaml(f"it is nested deeper than the limit of {MAX_DEPTH}")
        if values > MAX_VALUES or characters > MAX_BYTES:
            raise OversizedYaml(
                f"with its aliases written out, it is over the limit of {MAX_VALUES:,} values and "
                f"{MAX_BYTES:,} characters"
            )


def _with_absolute_files(command: str, folder: Path) -> str:
    """A server starts in a folder of its own, where it would not find what is beside the recipe."""

    def absolute(place: int, word: str) -> str:
        option, equals, name = word.rpartition("=")
        path = folder / Path(name).expanduser()
        # The `serve` of `vllm serve` is no path, even if a file has that name.
        is_meant = path.exists() if "/" in name else path.is_file() and ("." in name or not place)
        return f"{option}{equals}{path}" if is_meant else word

    with suppress(ValueError, OSError, RuntimeError):  # It is no command, or a word is no path.
        words = shlex.split(command)
        if (found := [absolute(*each) for each in enumerate(words)]) != words:
            return shlex.join(found)
    return command


def _with_named_benchmarks(layer: Layer, folder: Path) -> Layer:
    """Each benchmark as settings under a name, into which a later layer can merge its own."""
    if isinstance(tasks := value_at(layer, _BENCHMARKS), str | list):
        names = [Path(str(task)).stem for task in listed(tasks)]
        if len(set(names)) < len(names):
            raise BadInput("validation.benchmarks has two tasks of one name. Name each: {a: TASK}.")
        named = dict(zip(names, listed(tasks), strict=True))
        layer = merge(layer, nest(_BENCHMARKS, named or None))
    for keys in _named(layer, _BENCHMARKS):
        own = value_at(layer, keys)
        if isinstance(task := own.get("task") if isinstance(own, dict) else own, str):
            task = str(folder / Path(task).expanduser()) if task.endswith(TASK_FILES) else task
            layer = merge(layer, nest(keys, {"task": task}))
    return layer


def _noting(absolute: Any, written: Any) -> Any:
    if absolute == written or str(written).startswith((".", "~", CHAMPION_OF)):
        return absolute
    noted = _PathOrName(absolute)
    noted.written = written
    return noted


def _samples(layer: Layer) -> list[Keys]:
    """The keys of each `sample` section, and of `critiques`."""
    sections = [(*source, "sample") for source in (("data",), *_named(layer, _SOURCES))]
    sections.append(("data", "critiques"))
    return [keys for keys in sections if isinstance(value_at(layer, keys), dict)]


def _named(layer: Layer, keys: Keys) -> Iterator[Keys]:
    """The keys of each source or set under `keys`. A null removes one."""
    if isinstance(entries := value_at(layer, keys), dict):
        yield from ((*keys, name) for name, entry in entries.items() if entry is not None)


def _without(layer: Layer, section: Keys, names: Keys) -> Layer:
    if not section:
        return {key: value for key, value in layer.items() if key not in names}
    if not isinstance(inner := layer.get(section[0]), dict):
        return layer
    return layer | {section[0]: _without(inner, section[1:], names)}


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
