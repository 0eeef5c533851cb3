"""From a request to its settings and its track, with the checks that need more than the recipe."""

from pathlib import Path

from sft_core.base.locations import moved
from sft_core.config.recipe import Request, Resolved, resolve, side_run_track, start_folder
from sft_core.store import Home
from sft_core.store.runs import RunRecord, all_runs


def earlier_runs(home: Home, resolved: Resolved) -> list[RunRecord]:
    """The recipe's runs, newest first, but those of this track before any others."""
    runs = (run for run in all_runs(home) if run.recipe == resolved.recipe.name)
    return sorted(runs, key=lambda run: run.line != resolved.track)


def resolve_in(home: Home, request: Request, folder: Path | None = None) -> Resolved:
    """The request's settings and track. A side run (one on another model or other data than the
    recipe's) has a track named after its paths, which it keeps if the project's folder moves."""
    folder = folder or start_folder()
    resolved = resolve(request, folder)
    recipe = resolved.recipe
    if recipe.objective or recipe.gate.min or recipe.gate.max or recipe.validation.sets:
        from sft_core.evaluation.gate import check_names  # It imports pandas, which is slow.

        check_names(recipe)
    if (own := resolved.champions_track) == recipe.name or home.champions(own).exists():
        return resolved
    runs = [run for run in all_runs(home) if run.recipe == recipe.name]
    for old in dict.fromkeys(run.folder for run in runs if run.folder):
        if not old.exists():
            sources = moved(list(resolved.sources), folder, old)
            track = side_run_track(recipe.name, resolved.demo, sources)
            if home.champions(track).exists():
                return resolved.but(track=track + resolved.track.removeprefix(own))
    return resolved
