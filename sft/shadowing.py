"""Detects a user's module, such as a `tasks.py` beside a script, that hides a package of ours."""

from importlib.util import find_spec
from pathlib import Path

from sft_core.base.errors import BadInput


def refuse_shadows() -> None:
    for name in ("tasks", "flows", "deployments"):
        spec = find_spec(name)
        if spec and spec.origin and Path(spec.origin).parents[1] != Path(__file__).parents[1]:
            raise BadInput(
                f"{spec.origin} hides the package `{name}`, which is part of sft. "
                "Rename it, or start Python with -P."
            )
