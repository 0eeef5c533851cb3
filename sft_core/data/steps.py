"""A solution as a list of steps, and how a source writes them."""

from typing import Literal

from sft_core.base.frozen import Frozen

MAX_STEPS = 500
"""Each step has a prompt of its own, so the time to render a solution grows with their square."""


class StepReading(Frozen):
    """How to read solutions that may come as steps, for a step verifier or a critic."""

    separator: str
    first_step: int | None = None
    labels: Literal["each", "any", "none"] = "any"
    """Whether each step needs a label, or one for the solution will do, or none is read."""
    critiques: bool = False
    """Whether a column `critique` is read."""


def split_steps(solution: str, separator: str) -> list[str]:
    """Without blank ones, so an unfinished solution may end in the separator."""
    pieces = solution.replace("\r\n", "\n").split(separator.replace("\r\n", "\n"))
    return [step for piece in pieces if (step := piece.strip())]
