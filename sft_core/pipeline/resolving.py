"""A project whose folder has moved: its trials and its unfinished runs go with it."""

from pathlib import Path
from typing import Any

from sft_core.config.recipe import Request, Resolved, resolve, start_folder, trial_track
from sft_core.store.home import Home
from sft_core.store.runs import all_runs


def resolve_in(home: Home, request: Request, folder: Path | None = None) -> Resolved:
    """A trial is named after its paths. If it began in a folder that is gone, it keeps its name."""
    folder = folder or start_folder()
    resolved = resolve(request, folder)
    if resolved.track == resolved.recipe.name or home.champions(resolved.track).exists():
        return resolved
    runs = [run for run in all_runs(home) if run.recipe == resolved.recipe.name]
    for old in dict.fromkeys(run.folder for run in runs if run.folder):
        if not old.exists():
            sources = moved(list(resolved.sources), folder, old)
            track = trial_track(resolved.recipe.name, resolved.demo, sources)
            if home.champions(track).exists():
                return resolved.but(track=track)
    return resolved


def moved(value: Any, old: Path, new: Path) -> Any:
    """The same JSON value, with each path that lies under `old` put under `new`."""
    if isinstance(value, dict):
        return {key: moved(each, old, new) for key, each in value.items()}
    if isinstance(value, list):
        return [moved(each, old, new) for each in value]
    if isinstance(value, str) and value.startswith("/") and Path(value).is_relative_to(old):
        return str(new / Path(value).relative_to(old))
    return value
