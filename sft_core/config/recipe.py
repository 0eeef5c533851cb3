"""From a recipe's name and a run's options to the settings of that run.

Layers are merged in this order, later ones winning: each file from the furthest ancestor down,
each followed by its `demo` section on a demo run, and then the run's own options.
"""

import json
import os
import re
import shlex
from collections.abc import Iterator
from functools import cache, reduce
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import BaseModel, ValidationError, model_validator
from pydantic_core import ErrorDetails
from ruamel.yaml import YAMLError

from sft_core.base.digests import digest_of
from sft_core.base.errors import BadInput, did_you_mean, excerpt
from sft_core.base.frozen import Frozen
from sft_core.base.locations import check_name
from sft_core.base.private_urls import concealed, revealed, with_sources_concealed
from sft_core.config.layers import (
    MAX_BYTES,
    MAX_DEPTH,
    Layer,
    OversizedYaml,
    changed_keys,
    load_yaml,
    merge,
    nest,
    overlay,
    sources_of,
    value_at,
    with_absolute_paths,
    with_served_names,
)
from sft_core.config.settings import DataSettings, Recipe
from sft_core.config.settings.data import CHAMPION_OF, VERIFIER_PROMPT, NamedSource, SampleSettings
from sft_core.config.settings.operations import spelled_out
from sft_core.config.settings.train import CHAMPION
from sft_core.config.settings.validation import BenchmarkSettings

BUILT_IN = Path(__file__).parent / "recipes"

TUNING = "+tuning"
"""How the track of a run with `data.tuning` ends. No recipe's name has a plus in it."""

FILL_IN = "FILL_IN"
"""What `sft init` writes as the value of a setting that only the user can know."""

# Neither a side run nor a recipe that extends another publishes in that one's place.
_NOWHERE = {"repo_id": None, "to": None}
# Jinja's marks, or a field of `str.format`. The braces of `\boxed{yes}` are neither.
_PLACEHOLDER = re.compile(r"\{\{.*?\}\}|\{%.*?%\}|(?<![\w}^])\$?\{[a-z_]{2,}\}", re.DOTALL)
_RIGHT_THEN_WRONG = {("yes", "no"), ("true", "false"), ("correct", "incorrect"), ("right", "wrong")}


class Request(Frozen):
    """What to run: a recipe's name or path, and the options given to the command or the flow."""

    recipe: str
    demo: bool = False
    model: str | None = None
    data: str | list[str] | None = None
    repo_id: str | None = None
    overrides: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_secrets(cls, fields: Any) -> Any:
        return concealed(fields)

    def but(self, **changes: Any) -> Self:
        return super().but(**concealed(changes))


class Resolved(Frozen):
    """A request with its recipe files and options merged into one validated `Recipe`."""

    recipe: Recipe
    demo: bool
    track: str
    """The series of runs that compete for one champion (the model in use): the recipe's name. A
    side run (a demo, or a run on another model or data than the recipe's) adds a suffix to it."""
    sources: tuple[Any, ...] = ()
    """The model and the data, as they were written. A side run's suffix is a digest of them."""
    recipes_track: str | None = None
    """If the options make it a side run: the track that it would have without them."""

    @property
    def champions_track(self) -> str:
        """The track whose champion is this run's own. A sweep's trial has none but that."""
        return self.track.removesuffix(TUNING) if self.recipe.data.tuning else self.track

    @property
    def tracks_to_continue(self) -> tuple[str, ...]:
        """Whose champion `train.init_from` means: the recipe's, and failing that the run's own."""
        return tuple(filter(None, (self.recipes_track, self.champions_track)))


def resolve(request: Request, folder: Path | None = None) -> Resolved:
    folder = folder or start_folder()
    file = find_recipe(request.recipe, folder)
    own = _with_ancestors(file, request.demo, ())
    options = with_absolute_paths(revealed(_options(request)), folder)
    settings = overlay(own, options)

    sources = sources_of(settings)
    check_name(str(file))
    has_own_sources = str(sources) == str(sources_of(own))
    is_side_run = request.demo or not has_own_sources
    is_tuning = value_at(settings, ("data", "tuning"))
    for place in _NOWHERE:
        if is_tuning or (is_side_run and not value_at(options, ("publish", place))):
            settings = merge(settings, {"publish": {place: None}})

    recipe = _without_secrets(_validate(settings))
    track = side_run_track(recipe.name, request.demo, sources) if is_side_run else recipe.name
    track += TUNING if is_tuning else ""
    usual = side_run_track(recipe.name, True, sources_of(own)) if request.demo else recipe.name
    return Resolved(
        recipe=recipe,
        demo=request.demo,
        track=track,
        sources=tuple(sources),
        recipes_track=None if has_own_sources else usual,
    )


def with_options(settings: Layer, request: Request, folder: Path) -> Recipe:
    """Settings that come from no recipe file, with the request's options on top."""
    options = with_absolute_paths(revealed(_options(request)), folder)
    return _without_secrets(_validate(overlay(settings, options)))


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.yaml"))


@cache
def built_in_models() -> frozenset[str]:
    names = (value_at(_read(path), ("model", "name")) for path in BUILT_IN.glob("*.yaml"))
    return frozenset(filter(None, names))


def start_folder() -> Path:
    """The folder that relative paths in a run's options start from. `sft serve` sets its own."""
    return Path(os.environ.get("SFT_START_FOLDER") or Path.cwd())


def side_run_track(name: str, demo: bool, sources: list[Any]) -> str:
    return f"{name}-{'demo' if demo else 'trial'}-{digest_of(list(map(str, sources)))[:8]}"


def find_recipe(name: str, folder: Path) -> Path:
    if name in built_in_names():
        return BUILT_IN / f"{name}.yaml"
    path = (folder / Path(name).expanduser()).resolve()
    if not path.is_file():
        raise BadInput(
            f"There is no recipe {name!r}: it is not a file ({path}), and the built-in ones are "
            f"{', '.join(built_in_names())}."
        )
    return path


def with_settings(request: Request, typed: str = "") -> Request:
    """The request with its overrides, whose keys may be dotted, as one nested mapping. The settings
    that were `typed` into a form go on top."""
    # Only the outermost keys are split. Further in, a dot may belong to a metric's name.
    layers = [nest(key.split("."), value) for key, value in (request.overrides or {}).items()]
    layers += [parse_assignments(_assignments(line.strip())) for line in typed.split("\n")]
    merged: Layer = reduce(merge, layers)
    return request.but(overrides=merged or request.overrides)


def parse_assignments(assignments: list[str]) -> Layer:
    """Turn `--set a.b=1 --set c=x` into `{"a": {"b": 1}, "c": "x"}`."""
    layers = []
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key and equals) or key.count(".") > MAX_DEPTH:
            raise BadInput(f"--set takes KEY=VALUE, such as train.epochs=2, not {assignment!r}.")
        try:
            value = load_yaml(text)
        except OversizedYaml as error:
            raise BadInput(f"The value of {key} is refused: {error}.") from None
        except (YAMLError, TypeError) as error:
            raise BadInput(
                f"The value of {key} is not YAML. To give it as text, quote it: "
                f"--set \"{key}='…'\".\n{error}"
            ) from None
        layers.append(nest(key.strip().split("."), value))
    return reduce(merge, layers, {})


def as_yaml(value: Any) -> str:
    """A value as `--set` takes it: a plain word bare, and anything else as JSON."""
    text = json.dumps(value, ensure_ascii=False)
    text = "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)
    is_word = isinstance(value, str) and value.replace("/", "").replace(".", "").isidentifier()
    return value if is_word and parse_assignments([f"a={value}"]) == {"a": value} else text


def known_keys(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from known_keys(kind, f"{prefix}{name}.")


def _assignments(line: str) -> list[str]:
    """A line is one KEY=VALUE, or `--set` options as they were pasted from a shell."""
    if not line.startswith("--set"):
        return [line] if line else []
    try:
        words = shlex.split(line.removesuffix("\\"))
    except ValueError:
        raise BadInput(f"settings: a quote is not closed in {excerpt(line)}.") from None
    return [word.removeprefix("--set=") for word in words if word != "--set"]


def _with_ancestors(file: Path, demo: bool, children: tuple[Path, ...]) -> Layer:
    if file in children:
        raise BadInput(f"extends goes in a circle: {' → '.join(map(str, (*children, file)))}.")
    if len(children) > MAX_DEPTH:
        raise BadInput(f"{children[0]} extends more recipes than the limit of {MAX_DEPTH}.")
    own = _read(file)
    parent_name, demo_settings = own.pop("extends", None), own.pop("demo", None) or {}
    if not isinstance(demo_settings, dict):
        raise BadInput(f"{file}: demo should hold settings, as the recipe itself does.")

    parent: Layer = {}
    if parent_name is not None:
        parent_file = find_recipe(str(parent_name), file.parent)
        parent = _with_ancestors(parent_file, demo, (*children, file))
        parent = merge(parent, {"schedule": None, "publish": _NOWHERE})
    settings = overlay(parent, {"name": file.stem} | with_absolute_paths(own, file.parent))
    if not demo:
        return settings
    if value_at(parent, ("model", "name")) and value_at(own, ("model", "name")):
        # A demo keeps this file's data and settings, but runs on the parent's small model.
        settings["model"] = parent["model"]
    return overlay(settings, with_absolute_paths(demo_settings, file.parent))


def _read(file: Path) -> Layer:
    try:
        with file.open("rb") as stream:
            settings = load_yaml(stream.read(MAX_BYTES + 1))
    except OversizedYaml as error:
        raise BadInput(f"{file} is refused: {error}.") from None
    except (YAMLError, TypeError, OSError) as error:
        raise BadInput(f"{file} cannot be read as YAML: {error}") from None
    if not isinstance(settings, dict):
        raise BadInput(f"{file} should hold settings, such as `extends: cot-verify`.")
    # A heading with nothing under it sets nothing.
    return {key: value for key, value in settings.items() if value is not None}


def _options(request: Request) -> Layer:
    named = {
        ("model", "name"): request.model,
        ("data", "path"): request.data,
        ("publish", "repo_id"): request.repo_id,
    }
    layers = [nest(keys, value) for keys, value in named.items() if value is not None]
    return reduce(merge, layers, request.overrides or {})


def _validate(settings: Layer) -> Recipe:
    for key, _, value in changed_keys({}, {"data": settings.get("data")}):
        if value == FILL_IN:
            raise BadInput(
                f"{key} is still {FILL_IN}, as `sft init` left it. The comment at that line of "
                "the recipe shows what it saw in the file, and says what to write."
            )
    try:
        recipe = Recipe.model_validate(with_served_names(settings))
    except ValidationError as error:
        problems = dict(map(_explain, error.errors()))
        raise BadInput("\n".join(problems.values())) from None
    _check_data(recipe.data)
    if any(each.keep == "pairs" for each in recipe.data.sampling.values()):
        recipe = recipe.but(objective=recipe.objective or "preference")
    if recipe.data.critiques and recipe.objective not in (None, "critic"):
        raise BadInput("data.critiques is for objective: critic. Set that, or data.critiques=null.")
    if recipe.data.critiques:
        recipe = recipe.but(objective="critic")
    if recipe.train.keep_best and not recipe.train.eval_steps:
        raise BadInput("train.keep_best needs train.eval_steps, to know which is the best.")
    if recipe.train.patience and not recipe.train.keep_best:
        raise BadInput("train.patience needs train.keep_best, on whose groups it watches the loss.")
    if recipe.train.incremental and recipe.train.init_from:
        raise BadInput(
            "train.incremental continues from the champion, or else starts from the base model, so "
            "it cannot have a train.init_from. Unset one of them."
        )
    if "router_aux_loss_coef" in recipe.train.extra:  # TRL reads it in a method that we replace.
        raise BadInput("train.extra cannot hold router_aux_loss_coef: set train.router_loss.")
    if recipe.model.quantize and not recipe.lora.rank:
        raise BadInput("model.quantize freezes the weights, so it needs a lora.rank above 0.")
    if recipe.train.offload and not recipe.train.zero_stage:
        raise BadInput("train.offload needs a train.zero_stage above 0.")
    start = recipe.train.init_from or CHAMPION
    if not (recipe.lora.rank or start == CHAMPION or start.startswith(CHAMPION_OF)):
        raise BadInput("train.init_from takes an adapter. For a whole model, set model.name.")
    if recipe.model.quantize and recipe.train.zero_stage == 3:
        raise BadInput("model.quantize does not work with train.zero_stage 3. Use stage 2.")
    if reasoning := recipe.validation.reasoning:
        _check_server("validation.reasoning", reasoning.serve, reasoning.endpoint)
    if recipe.schedule:  # Not checked by `Schedule`, which must still load older stored recipes.
        try:
            spelled_out(recipe.schedule.cron)
        except ValueError as error:
            raise BadInput(f"schedule.cron: {recipe.schedule.cron!r} {error}.") from None
    return recipe


def _check_data(data: DataSettings) -> None:
    if not data.locations:
        raise BadInput(
            "data.path is missing. Set it or data.sources, or start the recipe with "
            "`extends: cot-verify`."
        )
    _check_wording(data)
    if "answer" in data.columns and not data.sampling:
        raise BadInput("data.columns.answer is for problems, which need data.sample.")
    for key, sample in data.generating.items():
        _check_generators(key, sample)
    for name, sample in data.sampling.items():
        _check_grading(data.sample_key(name), sample)
    if not data.sources:
        return
    for key in ("revision", "config", "splits", "sample"):
        if getattr(data, key) != DataSettings.model_fields[key].default:
            raise BadInput(f"data.{key} belongs to one source. Move it to data.sources.NAME.{key}.")
    if not any(source.weight for source in data.sources.values()):
        raise BadInput("data.sources: every weight is 0, so there is nothing to train on.")


def _check_wording(data: DataSettings) -> None:
    """Not checked by `DataSettings`, which must still load the recipes of stored models."""
    for response in data.responses:
        if found := _PLACEHOLDER.search(response):
            raise BadInput(
                f"data.responses has {excerpt(found[0])}, but a response is no template: it is "
                "trained as it is written. Write out the one for a wrong solution, and then the "
                "one for a right solution."
            )
    verdicts = tuple(it for each in data.responses for it in re.findall(r"\w+", each.lower())[:1])
    if data.prompt_template == VERIFIER_PROMPT and verdicts in _RIGHT_THEN_WRONG:
        raise BadInput(
            f"data.responses has {excerpt(data.responses[0], 30)} for a wrong solution, though the "
            "prompt asks whether it is correct. Swap the two responses."
        )
    if found := re.search(r"(?<![{\w])\{\s*(question|solution)\s*\}", data.prompt_template):
        raise BadInput(
            f"data.prompt_template has {found[0]}, which would be trained as it is written. "
            f"Give it two braces: {{{{ {found[1]} }}}}"
        )


def _check_generators(key: str, sample: SampleSettings) -> None:
    _check_server(key, sample.serve, sample.endpoint)
    if not sample.temperature and sample.samples > 1:
        raise BadInput(f"{key}: at a temperature of 0 all samples are alike. Set samples to 1.")
    if len(set(sample.models)) < len(sample.models):
        raise BadInput(f"{key}.models names a model twice. For more solutions, raise samples.")
    if sample.api == "chat" and not (sample.endpoint or sample.serve):
        raise BadInput(f"{key}.api is for a server. Set {key}.endpoint or {key}.serve.")
    if sample.api == "chat" and sample.prefill:
        raise BadInput(f"{key}.prefill needs the completions API: a chat API starts a new answer.")


def _check_grading(key: str, sample: SampleSettings) -> None:
    if sample.keep in ("mixed", "pairs") and sample.samples * len(sample.models) == 1:
        raise BadInput(
            f"{key}: with one solution to each problem, none has both a right and a wrong one. "
            f"Raise samples{', or set keep to all' * (sample.keep == 'mixed')}."
        )
    if sample.keep == "pairs" and sample.grader == "none":
        raise BadInput(f"{key}: pairs need a grader, to tell the better solution from the worse.")
    if sample.grader == "judge" and not sample.judge:
        raise BadInput(f"{key}.judge is missing. It takes an endpoint, a model and a prompt.")
    if sample.judge and sample.grader == "answer":
        raise BadInput(f"{key}.judge would not be asked. Set {key}.grader to judge, or unset it.")


def _check_server(key: str, serve: str | None, endpoint: str | None) -> None:
    """Not checked by the settings, as a model may be stored with a command that never ran."""
    if not serve:
        return
    if endpoint:
        raise BadInput(f"{key} takes serve or endpoint, not both.")
    try:
        words = shlex.split(serve)
    except ValueError as error:
        raise BadInput(f"{key}.serve cannot be read as a command: {str(error).lower()}.") from None
    if not words:
        raise BadInput(f"{key}.serve is empty.")
    if marks := {"|", "||", "&", "&&", ";", ">", ">>", "<", "2>&1"}.intersection(words):
        raise BadInput(f"{key}.serve has {min(marks)}, but is not run by a shell. Use a script.")


def _without_secrets(recipe: Recipe) -> Recipe:
    settings = recipe.model_dump(mode="json")
    hidden = with_sources_concealed(settings)
    return recipe if hidden == settings else Recipe.model_validate(hidden)


def _explain(error: ErrorDetails) -> tuple[str, str]:
    # pydantic adds the branch of a union, such as "literal['auto']", to the location.
    key = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
    if error["type"] == "extra_forbidden":
        known = [*known_keys(), "extends"]
        if error["loc"][:2] == ("data", "sources"):
            known = list(known_keys(NamedSource, f"data.sources.{error['loc'][2]}."))
        if error["loc"][:2] == ("validation", "benchmarks"):
            known = list(known_keys(BenchmarkSettings, f"validation.benchmarks.{error['loc'][2]}."))
        misplaced = [name for name in known if name.endswith(f".{error['loc'][-1]}")]
        return key, f"{key} is not a setting. {did_you_mean(key, misplaced or known)}"
    if key.endswith("_env"):  # Without the value, which may well be the secret itself.
        secret = "key, in capitals" if key.endswith("key_env") else "URL"
        return key, f"{key} takes the name of the environment variable that holds the {secret}."
    if error["type"] == "missing" and key.startswith(
        ("data.sources.", "data.sample.", "data.critiques.", "validation.")
    ):
        return key, f"{key} is missing."
    if error["type"] == "missing":
        return key, f"{key} is missing. Set it, or start the recipe with `extends: cot-verify`."
    if error["type"] == "model_type":
        return key, f"{key} should hold settings, not {excerpt(error['input'])}."
    # pydantic gives the rest only as a sentence.
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return key, f"{key}: {excerpt(error['input'])} {problem[0].lower()}{problem[1:]}."
