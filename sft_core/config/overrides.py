"""A run's overrides as people write them: with dotted keys, or typed into a form."""

import shlex
from functools import reduce

from sft_core.base.errors import BadInput, excerpt
from sft_core.config.layers import Layer, merge, nest
from sft_core.config.recipe import Request, parse_assignments


def with_settings(request: Request, typed: str = "") -> Request:
    """The request with its overrides as one nested mapping, and the `typed` settings on top."""
    # Only the outermost keys are split. Further in, a dot may belong to a metric's name.
    layers = [nest(key.split("."), value) for key, value in (request.overrides or {}).items()]
    layers += [parse_assignments(_assignments(line.strip())) for line in typed.split("\n")]
    merged: Layer = reduce(merge, layers)
    return request.but(overrides=merged or request.overrides)


def _assignments(line: str) -> list[str]:
    """A line is one KEY=VALUE, or `--set` options as they were pasted from a shell."""
    if not line.startswith("--set"):
        return [line] if line else []
    try:
        words = shlex.split(line.removesuffix("\\"))
    except ValueError:
        raise BadInput(f"settings: a quote is not closed in {excerpt(line)}.") from None
    return [word.removeprefix("--set=") for word in words if word != "--set"]
