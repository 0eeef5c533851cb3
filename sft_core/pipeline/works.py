"""Each step as keyed work: which settings it may see, which inputs it reads, and its version.

A step's function gets no more of the recipe than is picked out here, so its key cannot miss any.
"""

from dataclasses import replace
from typing import Any

from sft_core.base.digests import digest_of, source_version
from sft_core.base.frozen import Frozen
from sft_core.config.settings import ReasoningSettings, Recipe, SetSource
from sft_core.config.trainer_arguments import affecting_weights
from sft_core.data import aligning, named_sets
from sft_core.data import balance as balancing
from sft_core.data import download as downloading
from sft_core.data.problems import ProblemSettings, read_problems
from sft_core.data.prompt_template import variables_of
from sft_core.inference import scoring
from sft_core.model import files as model_files
from sft_core.model.spec import numerics_for, runtime_for
from sft_core.pipeline.pins import Pins
from sft_core.store.home import Home
from sft_core.store.models import Lineage, Model, ModelPin
from sft_core.store.outputs import MANIFEST, UNBUILT, Manifest, Output, Part, Work
from sft_core.text import template as templating
from sft_core.text import tokenize as tokenizing
from sft_core.text.encoding import TokenizeSettings
from sft_core.text.rendering import TemplateSettings
from sft_core.training import job, launcher
from sft_core.training.start import fetch_start

_DATA_CODE = ("data/**/*.py",)
_TEXT_CODE = ("text/*.py", "data/*.py")
_READERS = ("pyarrow", "datasets", "pydantic")


class HeldOut(Frozen):
    """A table of examples to score."""

    rows: Part
    files: tuple[str, ...]


class Downloaded(Frozen):
    pins: Pins
    rows: Part
    files: tuple[str, ...]
    tokenizer: Part
    weights: Part = UNBUILT
    start: Part | None = None
    sets: dict[str, HeldOut] = {}
    problems: Output | None = None


def read_settings(recipe: Recipe, pins: Pins) -> downloading.DownloadSettings:
    named = (name for each in recipe.validation.slice_by for name in (each.column, each.label))
    return downloading.DownloadSettings.taken_from(
        recipe.data,
        sources=pins.data,
        prompt_variables=variables_of(recipe.data.prompt_template),
        kept_columns=sorted(set(filter(None, named))),
    )


def rows(recipe: Recipe, pins: Pins) -> Work:
    code = source_version(_DATA_CODE, _READERS)
    return Work("download", code, downloading.download, read_settings(recipe, pins))


def set_rows(recipe: Recipe, pins: Pins, name: str) -> Work:
    data = recipe.validation.sets[name].in_place_of(recipe.data)
    unsliced = recipe.but(data=data, validation=recipe.validation.but(slice_by=()))
    return rows(unsliced, pins.but(data=pins.sets[name]))


def reread(recipe: Recipe, pins: Pins, set_name: str | None) -> Work:
    """The data, or a named set, under an earlier model's prompt and grouping."""
    unsliced = recipe.but(validation=recipe.validation.but(slice_by=()))
    work = set_rows(unsliced, pins, set_name) if set_name else rows(unsliced, pins)
    return replace(work, step="reread", settings=work.settings.but(for_earlier_model=True))


def align(held_out: Part, reread: Part) -> Work:
    code, inputs = (
        source_version(_DATA_CODE, ("pyarrow",)),
        {"held_out": held_out, "reread": reread},
    )
    return Work("align", code, aligning.align, Frozen(), inputs)


def gather(source: SetSource, read: Part) -> Work:
    settings = named_sets.GatherSettings(is_split_named=source.split is not None)
    code = source_version(_DATA_CODE, ("pyarrow",))
    return Work("set", code, named_sets.gather, settings, {"rows": read})


def problems(reasoning: ReasoningSettings, pins: Pins) -> Work:
    settings = ProblemSettings.taken_from(reasoning, sources=pins.problems)
    return Work("problems", source_version(_DATA_CODE, _READERS), read_problems, settings)


def start(model: ModelPin) -> Work:
    return Work("start", source_version(("training/start.py",), ()), fetch_start, model)


def tokenizer(recipe: Recipe, pins: Pins) -> Work:
    settings = model_files.TokenizerSettings.taken_from(
        recipe.model, model=pins.model, chat_template=pins.chat_template
    )
    code = source_version(("model/files.py", "text/profile.py"), ("transformers", "tokenizers"))
    return Work("tokenizer", code, model_files.fetch_tokenizer, settings)


def weights(base: ModelPin) -> Work:
    return Work("weights", source_version(("model/files.py",), ()), model_files.fetch_weights, base)


def balance(recipe: Recipe, examples: Part, files: tuple[str, ...]) -> Work:
    return Work(
        "balance",
        source_version(_DATA_CODE, ("pyarrow", "pandas")),
        balancing.balance,
        balancing.BalanceSettings.taken_from(recipe.data),
        inputs={"rows": examples},
        how={"files": files},
    )


def template(
    recipe: Recipe, examples: Part, tokenizer: Part, files: tuple[str, ...], to_score: bool = False
) -> Work:
    return Work(
        "template",
        source_version(_TEXT_CODE, ("pyarrow", "transformers", "jinja2")),
        templating.template,
        TemplateSettings.of(recipe).but(rows_text_only=to_score or None),
        inputs={"rows": examples, "tokenizer": tokenizer},
        how={"files": files, "model_name": template_name(recipe)},
    )


def tokenize(recipe: Recipe, rendered: Part, tokenizer: Part, files: tuple[str, ...]) -> Work:
    return Work(
        "tokenize",
        source_version(_TEXT_CODE, ("tokenizers",)),
        tokenizing.tokenize,
        TokenizeSettings.taken_from(recipe.data),
        inputs={"rows": rendered, "tokenizer": tokenizer},
        how={"files": files},
    )


def train(home: Home, recipe: Recipe, inputs: Downloaded, tokens: Output) -> Work:
    train, settings = recipe.train, job.settings_for(recipe)
    execution = job.execution_for(home, recipe, inputs.pins.model)
    # The ids say all that the tokenizer did, and held-out rows matter only if they pick the best.
    keyed = {"rows": tokens.part("train"), "weights": inputs.weights}
    unkeyed = {"tokenizer": inputs.tokenizer}
    (keyed if train.keep_best else unkeyed)["holdout"] = tokens.part("holdout")
    how = {"execution": execution} | {name: part.path for name, part in unkeyed.items()}
    afresh = Work("train", job.VERSION, launcher.train, settings, keyed, how)
    spellings = _spellings(home, afresh, train.deepspeed)

    def starting_from(start: Part | None) -> Work:
        works = [
            replace(each, inputs=keyed | ({"start": start} if start else {})) for each in spellings
        ]
        begun = (
            w for w in works if home.output("train", w.key).exists() or home.work(w.key).exists()
        )
        return next(begun, works[0])

    if not (inputs.start and inputs.pins.start):
        return starting_from(None)

    # A champion that has had this very lesson is not given it again: its own training stands.
    if (lineage := inputs.pins.start.lineage) and lineage.key_without_start in [
        w.key for w in spellings
    ]:
        if not lineage.start:
            return starting_from(None)
        if (own := starting_from(UNBUILT.but(digest=lineage.start))).find(home):
            return own
    return starting_from(inputs.start)


def _spellings(home: Home, work: Work, deepspeed: dict[str, Any]) -> list[Work]:
    """Format 1 has all of `train.deepspeed` in the key, and its trainings must be found."""
    stored = (Manifest.at(file) for file in home.root.glob(f"outputs/train/*/{MANIFEST}"))
    configs = [affecting_weights(deepspeed), deepspeed]
    configs += [each.key.settings.get("deepspeed", {}) for each in stored if each]
    alike = {digest_of(each): each for each in configs if affecting_weights(each) == configs[0]}
    return [replace(work, settings=work.settings.but(deepspeed=each)) for each in alike.values()]


def lineage_of(trained: Output) -> Lineage:
    inputs = dict(trained.manifest.key.inputs)
    start = inputs.pop("start", None)
    return Lineage(lesson=trained.manifest.key.but(inputs=inputs).digest, start=start)


def score(home: Home, recipe: Recipe, model: Model, holdout: Part) -> Work:
    return Work(
        "score",
        scoring.VERSION,
        scoring.score,
        scoring.ScoreSettings(model=numerics_for(recipe), max_rows=recipe.validation.max_rows),
        inputs={"rows": holdout, **model.parts},
        how={"runtime": runtime_for(home, recipe), "tokenizer": model.tokenizer.path},
    )


def template_name(recipe: Recipe) -> str:
    return recipe.model.chat_template or recipe.model.name


def file_names(downloaded_rows: Output) -> tuple[str, ...]:
    return tuple(file["name"] for file in downloaded_rows.figures.get("files", ()))
