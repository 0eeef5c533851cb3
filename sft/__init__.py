"""The Python interface. Each function is the command of the same name, and `sft.tasks` has the
steps for a flow of your own.

`options` are those of the commands: `demo`, `model`, `data`, `repo_id`, and `overrides`, a nested
dictionary of settings.
"""

import json
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from sft_core.base.errors import BadInput, Failure

if TYPE_CHECKING:
    from sft_core.commands.models import Evaluation
    from sft_core.config.recipe import Request
    from sft_core.release.publish import Release
    from sft_core.store.runs import RunRecord

__all__ = ["BadInput", "Failure", "evaluate", "predict", "promote", "rollback", "run"]
__version__ = version("sft")

Recipe = str | PathLike[str]


def run(recipe: Recipe, *, until: str | None = None, **options: Any) -> "RunRecord":
    """Run the pipeline and wait. A step that fails raises nothing: see `state` and `error`."""
    from sft.shadowing import refuse_shadows

    refuse_shadows()
    from deployments.running import run_here

    return run_here(_request(recipe, options), until)


def evaluate(recipe: Recipe, *, run: str | None = None, **options: Any) -> "Evaluation":
    """Score the champion, or a run's model, on today's held-out rows."""
    from sft_core.commands import models

    return models.evaluate(_request(recipe, options), run)


def predict(
    recipe: Recipe,
    rows: str | PathLike[str] | Iterable[Mapping[str, Any]],
    *,
    run: str | None = None,
    best: bool = False,
    max_new_tokens: int | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """The champion's answer for each row, of a file or of a list. Each call loads the model."""
    from sft_core.commands import models

    if isinstance(rows, str | PathLike):
        return models.predict(_request(recipe, options), run, Path(rows), best, max_new_tokens)
    request = _request(recipe, options, as_json_lines=True)
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "rows.jsonl")
        file.write_text("".join(json.dumps(dict(row)) + "\n" for row in rows))
        return models.predict(request, run, file, best, max_new_tokens)


def promote(run: str, *, repo_id: str | None = None) -> "Release":
    """Make a run's model the champion, whatever the gate said."""
    from sft_core.commands import models

    return models.promote(run, repo_id)


def rollback(recipe: Recipe, **options: Any) -> "Release":
    """Restore the champion before this one, on the Hub too."""
    from sft_core.commands import models

    return models.roll_back(_request(recipe, options))


def _request(recipe: Recipe, options: dict[str, Any], as_json_lines: bool = False) -> "Request":
    from sft_core.config.overrides import with_settings
    from sft_core.config.recipe import Request, merge

    options = json.loads(json.dumps(options, default=fspath))  # Paths, wherever they stand.
    request = with_settings(Request(recipe=fspath(recipe), **options))
    if as_json_lines:
        plain = {"data": {"format": "jsonl", "encoding": "utf-8"}}
        request = request.but(overrides=merge(request.overrides or {}, plain))
    return request
