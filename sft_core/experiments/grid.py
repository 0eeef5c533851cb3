"""The trials of a sweep: one for each combination of the values to try."""

import json
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from sft_core.base.digests import digest_of
from sft_core.base.errors import BadInput, excerpt
from sft_core.base.frozen import Frozen
from sft_core.base.private_urls import concealed
from sft_core.config.layers import merge, nest, value_at
from sft_core.config.recipe import Request, Resolved, parse_assignments
from sft_core.operations.run_report import named_options
from sft_core.pipeline import preflight
from sft_core.pipeline.tracks import resolve_in
from sft_core.store import Home

Tries = Mapping[str, Sequence[Any]]

_TUNING = "data.tuning"
_NOT_TO_TRY = {
    _TUNING: "picks the rows on which trials are compared",
    "train.processes": "does not change the model, so every trial would give the same one",
}
_MOST_TRIALS = 1000
_MOST_TUNING = 0.2


class Trial(Frozen):
    number: int
    settings: dict[str, Any]
    """Its value of each key that is tried."""
    request: Request
    resolved: Resolved

    @property
    def name(self) -> str:
        return ", ".join(_assignments(self.settings))

    @property
    def identity(self) -> str:
        return identity_of(self.resolved.recipe.model_dump(mode="json"))

    def with_settings(self, home: Home, settings: Mapping[str, Any]) -> "Trial":
        request = _with(self.request, settings)
        return self.but(request=request, resolved=resolve_in(home, request))


def identity_of(settings: dict[str, Any]) -> str:
    """The number of processes is left out, as a sweep chooses it by the devices that are free."""
    return digest_of(merge(settings, {"train": {"processes": None}}))


def parse_tries(options: Sequence[str]) -> dict[str, list[Any]]:
    """Turn `--try a.b=1,2` into `{"a.b": [1, 2]}`. The list may be in brackets."""
    tries = {}
    for option in options:
        key, _, text = (part.strip() for part in option.partition("="))
        if not (key and text):
            raise BadInput(f"--try takes KEY=LIST, such as train.epochs=1,2, not {option!r}.")
        if key in tries:
            raise BadInput(f"--try names {key} twice. Give all its values in one list.")
        try:
            values = value_at(parse_assignments([f"{key}=[{text}]"]), tuple(key.split(".")))
        except BadInput:
            raise BadInput(
                f"--try {key}: {excerpt(text)} is not a list of YAML values. Quote any text that "
                "has a comma, a colon or a bracket in it."
            ) from None
        tries[key] = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    return tries


def trials_of(home: Home, request: Request, tries: Tries) -> list[Trial]:
    """Raises `BadInput` if any combination is not a recipe that this machine can train."""
    _check_shape(tries)
    trials: dict[str, Trial] = {}
    for number, values in enumerate(product(*tries.values()), start=1):
        settings = concealed(dict(zip(tries, values, strict=True)))
        try:
            trial = _trial(home, request, number, settings)
        except BadInput as error:
            raise BadInput(f"With {', '.join(_assignments(settings))}: {error}") from None
        key = digest_of(trial.resolved.recipe.model_dump(mode="json"))
        if (twin := trials.setdefault(key, trial)) is not trial:
            raise BadInput(f"{twin.name} and {trial.name} are the same settings. Leave one out.")
    return list(trials.values())


def command_to_train(home: Home, request: Request, trial: Trial) -> str:
    """The `sft run` that trains with the trial's settings on all the rows, and faces the gate."""
    request = _with(request, trial.settings)
    settings = dict(_dotted(request.overrides or {}))
    settings.pop(_TUNING, None)
    if resolve_in(home, _with(request.but(overrides=None), settings)).recipe.data.tuning:
        settings[_TUNING] = None
    words = ["sft", "run", *named_options(request.model_dump())]
    return shlex.join([*words, *(w for each in _assignments(settings) for w in ("--set", each))])


def _check_shape(tries: Tries) -> None:
    if not tries:
        raise BadInput("A sweep needs values to try, such as --try train.epochs=1,2.")
    for key, values in tries.items():
        if not isinstance(values, list | tuple) or not values:
            raise BadInput(f"{key} needs a list of values to try, not {excerpt(values)}.")
    for key in tries.keys() & _NOT_TO_TRY:
        raise BadInput(f"{key} {_NOT_TO_TRY[key]}. Use --set for it.")
    if (count := math.prod(map(len, tries.values()))) > _MOST_TRIALS:
        raise BadInput(f"That is {count:,} trials, and the limit is {_MOST_TRIALS:,}.")


def _trial(home: Home, request: Request, number: int, settings: dict[str, Any]) -> Trial:
    request = _with(request, settings)
    trial = Trial(
        number=number, settings=settings, request=request, resolved=resolve_in(home, request)
    )
    preflight.check_machine(recipe := trial.resolved.recipe)
    share = recipe.data.tuning or min(recipe.data.holdout, _MOST_TUNING)
    return trial.with_settings(home, {_TUNING: share, "notify.webhook_env": None})


def _with(request: Request, settings: Mapping[str, Any]) -> Request:
    """A key that is tried wins over an option such as `--model`."""
    overrides = request.overrides or {}
    for key, value in settings.items():
        overrides = merge(overrides, nest(key.split("."), value))
    options = {"model.name": "model", "data.path": "data"}
    return request.but(overrides=overrides, **{options[k]: None for k in options if k in settings})


def _dotted(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A mapping stays whole if `--set` could not spell one of its keys, such as `meta.kind`."""
    for name, value in settings.items():
        if value and isinstance(value, dict) and all(str(key).isidentifier() for key in value):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _assignments(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={as_yaml(value)}" for key, value in settings.items()]


def as_yaml(value: Any) -> str:
    """As `--set` takes it: a plain word bare, and anything else as JSON."""
    text = json.dumps(value, ensure_ascii=False)
    text = "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)
    is_word = isinstance(value, str) and value.replace("/", "").replace(".", "").isidentifier()
    return value if is_word and parse_assignments([f"a={value}"]) == {"a": value} else text
