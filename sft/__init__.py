"""The Python interface. Each function is the command of the same name, and `sft.tasks` has the
steps for a flow of your own. The *champion* is a recipe's most recently promoted model.

`options` are those of the commands: `demo`, `model`, `data`, `repo_id`, and `overrides`, a nested
dictionary of settings.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from sft.shadowing import refuse_shadows
from sft_core.base.digests import installed_versions
from sft_core.base.errors import BadInput, Failure

if TYPE_CHECKING:
    from sft_core.commands.export import Export, ExportFormat
    from sft_core.config.recipe import Request
    from sft_core.experiments.eval import Evaluation
    from sft_core.experiments.reproduce import Reproduction
    from sft_core.experiments.results import RunComparison, SweepResult
    from sft_core.release.publish import Release
    from sft_core.serving.loaded_model import LoadedModel
    from sft_core.store.runs import RunRecord

__all__ = [
    "BadInput",
    "Failure",
    "compare",
    "evaluate",
    "export",
    "load",
    "predict",
    "promote",
    "reproduce",
    "rollback",
    "run",
    "sweep",
]
__version__ = installed_versions("sft").get("sft", "unknown")

Recipe = str | PathLike[str]


def run(recipe: Recipe, *, until: str | None = None, **options: Any) -> "RunRecord":
    """Run the pipeline and wait. A failed step does not raise: check `state` and `error`."""
    refuse_shadows()
    from deployments.foreground import run_here

    return run_here(_request(recipe, options), until)


def evaluate(
    recipe: Recipe,
    *,
    run: str | None = None,
    base: bool = False,
    on: str | PathLike[str] | None = None,
    split: str | None = None,
    by: str | Sequence[str] = (),
    against: str | None = None,
    unseen: bool = False,
    rows: str | PathLike[str] | None = None,
    **options: Any,
) -> "Evaluation":
    """Score the champion, a run's model or the base, on the held-out rows or on the source `on`."""
    from sft_core.experiments.eval import EvalOptions, run_eval

    asked = EvalOptions(
        run=run,
        base=base,
        on=None if on is None else fspath(on),
        split=split,
        by=(by,) if isinstance(by, str) else tuple(by),
        against=against,
        unseen=unseen,
        rows=None if rows is None else Path(rows),
    )
    return run_eval(_request(recipe, options), asked)


def compare(first: str, second: str) -> "RunComparison":
    """Find what differs between two runs. Each difference is the second's less the first's."""
    from sft_core.experiments.compare import compare_runs

    return compare_runs(first, second)


def sweep(recipe: Recipe, tries: Mapping[str, Sequence[Any]], **options: Any) -> "SweepResult":
    """Train with each combination of `tries`, such as `{"train.epochs": [1, 2]}`, and pick one."""
    refuse_shadows()
    from deployments.foreground import sweep_here

    return sweep_here(_request(recipe, options), _as_json(dict(tries)))


def reproduce(run: str, *, overrides: dict[str, Any] | None = None) -> "Reproduction":
    """Train a run's model again, past the cache, and compare the weights."""
    from sft_core.experiments.reproduce import reproduce as reproduce_run

    return reproduce_run(run, _as_json(overrides))


def predict(
    recipe: Recipe,
    rows: str | PathLike[str] | Iterable[Mapping[str, Any]],
    *,
    run: str | None = None,
    tag: str | None = None,
    base: bool = False,
    best: bool = False,
    vote: bool = False,
    max_new_tokens: int | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Return the champion's answer for each row of a file or list. Each call loads the model,
    so use `load` for many calls."""
    from sft_core.pipeline.preloading import preloading_for_serving

    with preloading_for_serving():
        from sft_core.config.layers import merge
        from sft_core.serving.loaded_model import predict_file
        from sft_core.serving.locate import Locator

        request, how = _request(recipe, options), (best, vote, max_new_tokens)
        if isinstance(rows, str | PathLike):
            return predict_file(Locator(request, tag, run, base=base), Path(rows), *how)
        json_lines = {"data": {"format": "jsonl", "encoding": "utf-8", "records": None}}
        request = request.but(overrides=merge(request.overrides or {}, json_lines))
        with TemporaryDirectory() as scratch:
            file = Path(scratch, "rows.jsonl")
            file.write_text("".join(json.dumps(dict(row)) + "\n" for row in rows))
            return predict_file(Locator(request, tag, run, base=base), file, *how)


def load(
    source: Recipe,
    tag: str | None = None,
    *,
    run: str | None = None,
    recipe: Recipe | None = None,
    devices: Sequence[int] | None = None,
    policy: Any = None,
    policy_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> "LoadedModel":
    """Load a model, to call its `predict` or `reward` many times.

    `source` is a recipe, which gives its champion, or the model of a `tag` or a `run`. It may also
    be where a model was published or exported; one from the first release needs its `recipe`.
    `devices` are the GPUs that each get a copy. By default, there is one copy.

    `policy` is the tokenizer, folder or Hub id of the model whose completions `reward` gets, and
    `policy_options` are the variables of its chat template. TRL's trainers need neither.
    """
    from sft_core.pipeline.preloading import preloading_for_serving

    with preloading_for_serving():
        from sft_core.serving.loaded_model import LoadedModel
        from sft_core.serving.locate import Locator
        from sft_core.serving.policy import Policy
        from sft_core.serving.service import ModelService

        known = Policy.named(policy, policy_options)
        locator = Locator(
            _request(source, options), tag and str(tag), run, fspath(recipe) if recipe else None
        )
        return LoadedModel(ModelService(locator, "library", devices), known)


def export(
    recipe: Recipe,
    out: str | PathLike[str],
    *,
    format: "ExportFormat" = "merged",
    quantize: str | Sequence[str] = (),
    tag: str | None = None,
    run: str | None = None,
    **options: Any,
) -> "Export":
    """Write the champion to a folder or URL as an `adapter`, `merged` or `gguf`, and measure it."""
    from sft_core.commands.export import export_model

    types = (quantize,) if isinstance(quantize, str) else quantize
    return export_model(_request(recipe, options), format, fspath(out), types, tag, run)


def promote(run: str, *, repo_id: str | None = None) -> "Release":
    """Make a run's model the champion, whatever the gate decided."""
    from sft_core.commands import models

    return models.promote(run, repo_id)


def rollback(recipe: Recipe, **options: Any) -> "Release":
    """Restore the previous champion, here and where it is published."""
    from sft_core.commands import models

    return models.roll_back(_request(recipe, options))


def _request(recipe: Recipe, options: dict[str, Any]) -> "Request":
    from sft_core.config.recipe import Request, with_settings

    return with_settings(Request(recipe=fspath(recipe), **_as_json(options)))


def _as_json(value: Any) -> Any:
    """Makes every Path a string."""
    return json.loads(json.dumps(value, default=fspath))
