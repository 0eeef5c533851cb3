"""Each step as keyed work: which settings it may see, which inputs it reads, and its version.

A step's function gets no more of the recipe than is picked out here, so its key cannot miss any.
"""

from dataclasses import dataclass
from pathlib import Path

from sft_core.data import balance as balancing
from sft_core.data import download as downloading
from sft_core.data.prompt_template import variables_of
from sft_core.hardware import gpus, precision_for, processes_for
from sft_core.model import files as model_files
from sft_core.model.spec import Numerics, Runtime
from sft_core.pins import Pins
from sft_core.release.export import WEIGHT_FILES
from sft_core.settings import Recipe
from sft_core.store.champions import ModelPin
from sft_core.store.digests import source_version
from sft_core.store.outputs import Output, Part, Work
from sft_core.text import template as templating
from sft_core.text import tokenize as tokenizing
from sft_core.text.encoding import TokenizeSettings
from sft_core.text.rendering import TemplateSettings
from sft_core.training import job, launcher
from sft_core.training.reserved import NOT_IN_KEY
from sft_core.validation import scoring

NAMES = ("download", "balance", "template", "tokenize", "train", "validate", "publish")

_DATA_CODE = ("data/**/*.py",)
_TEXT_CODE = ("text/*.py", "data/*.py")


@dataclass(frozen=True)
class Downloaded:
    rows: Part
    files: tuple[str, ...]
    base: ModelPin
    tokenizer: Part
    weights: Part


def read_settings(recipe: Recipe, pins: Pins) -> downloading.DownloadSettings:
    return downloading.DownloadSettings.taken_from(
        recipe.data, sources=pins.data, prompt_variables=variables_of(recipe.data.prompt_template)
    )


def rows(recipe: Recipe, pins: Pins) -> Work:
    code = source_version(_DATA_CODE, ("pyarrow", "datasets", "pydantic"))
    return Work("download", code, downloading.download, read_settings(recipe, pins))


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


def template(recipe: Recipe, examples: Part, tokenizer: Part, files: tuple[str, ...]) -> Work:
    return Work(
        "template",
        source_version(_TEXT_CODE, ("pyarrow", "transformers", "jinja2")),
        templating.template,
        TemplateSettings.taken_from(recipe.data),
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


def train(recipe: Recipe, inputs: Downloaded, rows: Part, holdout: Part, reports: Path) -> Work:
    train, scored_rows = recipe.train, recipe.validation.max_rows
    best = job.Selection(eval_steps=train.eval_steps or 0, max_rows=scored_rows)
    settings = job.TrainingSettings.taken_from(
        train,
        model=_numerics(recipe),
        lora=recipe.lora if recipe.lora.rank else None,
        epochs=None if train.max_steps else train.epochs,
        adam_8bit=train.adam_8bit and not recipe.lora.rank,
        keep_best=best if train.keep_best else None,
        extra={key: value for key, value in train.extra.items() if key not in NOT_IN_KEY},
    )
    conduct = job.Conduct.taken_from(
        train,
        runtime=_runtime(recipe),
        base=inputs.base,
        eval_rows=scored_rows,
        reports=reports,
        extra={key: value for key, value in train.extra.items() if key in NOT_IN_KEY},
    )
    # The ids say all that the tokenizer did, and held-out rows matter only if they pick the best.
    keyed, unkeyed = {"rows": rows, "weights": inputs.weights}, {"tokenizer": inputs.tokenizer}
    (keyed if train.keep_best else unkeyed)["holdout"] = holdout
    how = {"conduct": conduct} | {name: part.path for name, part in unkeyed.items()}
    return Work("train", job.VERSION, launcher.train, settings, keyed, how)


def score(recipe: Recipe, holdout: Part, tokenizer: Part, base: Part, model: Part | None) -> Work:
    """Of the trained `model`, or of `base` alone if that is None."""
    if model and recipe.lora.rank:
        parts = {"weights": base, "adapter": model}
    else:
        parts = {"weights": model or base}
    return Work(
        "score",
        scoring.VERSION,
        scoring.score,
        scoring.ScoreSettings(model=_numerics(recipe), max_rows=recipe.validation.max_rows),
        inputs={"rows": holdout, **parts},
        how={"runtime": _runtime(recipe), "tokenizer": tokenizer.path},
    )


def template_name(recipe: Recipe) -> str:
    return recipe.model.chat_template or recipe.model.name


def file_names(downloaded_rows: Output) -> tuple[str, ...]:
    return tuple(file["name"] for file in downloaded_rows.figures["files"])


def model_of(trained: Output) -> Part:
    return trained.part("model", WEIGHT_FILES)


def _numerics(recipe: Recipe) -> Numerics:
    return Numerics(dtype=precision_for(recipe), quantize=recipe.model.quantize)


def _runtime(recipe: Recipe) -> Runtime:
    return Runtime.taken_from(
        recipe.train,
        cuda=bool(gpus()),
        processes=processes_for(recipe),
        attention=recipe.model.attention,
        trust_remote_code=recipe.model.trust_remote_code,
    )
