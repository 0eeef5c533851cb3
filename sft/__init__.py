"""The Python interface. Each function is the command of the same name, and `sft.tasks` has the
steps for a flow of your own. The *champion* is a recipe's most recently promoted model.

`options` are those of the commands: `demo`, `model`, `data`, `repo_id`, and `overrides`, a nested
dictionary of settings.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from sft.shadowing import refuse_shadows
from sft_core.base.errors import BadInput, Failure

if TYPE_CHECKING:
    from sft_core.commands.models import Evaluation
    from sft_core.config.recipe import Request
    from sft_core.loaded.model import LoadedModel
    from sft_core.release.publish import Release
    from sft_core.store.runs import RunRecord

__all__ = ["BadInput", "Failure", "evaluate", "load", "predict", "promote", "rollback", "run"]
__version__ = version("sft")

Recipe = str | PathLike[str]


def run(recipe: Recipe, *, until: str | None = None, **options: Any) -> "RunRecord":
    """Run the pipeline and wait. A failed step does not raise: check `state` and `error`."""
    refuse_shadows()
    from deployments.running import run_here

    return run_here(_request(recipe, options), until)


def evaluate(recipe: Recipe, *, run: str | None = None, **options: Any) -> "Evaluation":
    """Score the champion, or a run's model, on the current held-out rows."""
    from sft_core.commands import models

    return models.evaluate(_request(recipe, options), run)


def predict(
    recipe: Recipe,
    rows: str | PathLike[str] | Iterable[Mapping[str, Any]],
    *,
    run: str | None = None,
    tag: str | None = None,
    best: bool = False,
    vote: bool = False,
    max_new_tokens: int | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Return the champion's answer for each row of a file or list. Each call loads the model,
    so use `load` for many calls."""
    from sft_core.commands.predict import predict_file
    from sft_core.config.layers import merge
    from sft_core.loaded.locating import Locator

    request = _request(recipe, options)
    if isinstance(rows, str | PathLike):
        return predict_file(Locator(request, tag, run), Path(rows), best, vote, max_new_tokens)
    json_lines = {"data": {"format": "jsonl", "encoding": "utf-8", "records": None}}
    request = request.but(overrides=merge(request.overrides or {}, json_lines))
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "rows.jsonl")
        file.write_text("".join(json.dumps(dict(row)) + "\n" for row in rows))
        return predict_file(Locator(request, tag, run), file, best, vote, max_new_tokens)


def load(
    source: Recipe,
    tag: str | None = None,
    *,
    run: str | None = None,
    recipe: Recipe | None = None,
    devices: Sequence[int] | None = None,
    **options: Any,
) -> "LoadedModel":
    """Load a model, to call its `predict` or `reward` many times.

    `source` is a recipe, which gives its champion, or the model of a `tag` or a `run`. It may also
    be a published repository or an exported folder; one from the first release needs its `recipe`.
    `devices` are the GPUs that each get a copy. By default, there is one copy.
    """
    from sft_core.loaded.locating import Locator
    from sft_core.loaded.model import LoadedModel
    from sft_core.loaded.resident import Resident

    locator = Locator(
        _request(source, options), tag and str(tag), run, fspath(recipe) if recipe else None
    )
    return LoadedModel(Resident(locator, "library", devices))


def promote(run: str, *, repo_id: str | None = None) -> "Release":
    """Make a run's model the champion, whatever the gate decided."""
    from sft_core.commands import models

    return models.promote(run, repo_id)


def rollback(recipe: Recipe, **options: Any) -> "Release":
    """Restore the previous champion, locally and on the Hub."""
    from sft_core.commands import models

    return models.roll_back(_request(recipe, options))


def _request(recipe: Recipe, options: dict[str, Any]) -> "Request":
    from sft_core.config.overrides import with_settings
    from sft_core.config.recipe import Request

    options = json.loads(json.dumps(options, default=fspath))  # Makes every Path a string.
    return with_settings(Request(recipe=fspath(recipe), **options))
