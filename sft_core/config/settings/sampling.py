"""The `sample` section of a source, whose rows are then made by sampling solutions to problems."""

from typing import Annotated, Literal

from pydantic import Field

from sft_core.base.frozen import Described
from sft_core.config.settings.types import Count, Endpoint, Name, Names, Number, Positive, Whole

Keep = Literal["mixed", "all", "right"]

CHAMPION_OF = "champion:"
BOX_THE_ANSWER = "\nPlease reason step by step, and put your final answer within \\boxed{}."


class SampleSettings(Described):
    models: Annotated[Names, Field(min_length=1)]
    """The generators, which write the solutions: Hub ids, folders, or `champion:RECIPE`."""
    samples: Count = 8
    """The number of solutions that each generator writes for each problem."""
    max_problems: Count | None = None
    """The maximum number of problems to solve. They are a stable choice as the data grows."""
    keep: Keep = "mixed"
    """Train on problems with right and wrong solutions, on all, or on right ones as chat rows."""
    per_problem: Count | None = None
    """The most training rows that one problem may give. Right and wrong ones take turns."""
    system: str = ""
    """The generators' system prompt."""
    instruction: str = BOX_THE_ANSWER
    """The text to append to each question, for the generators."""
    prefill: str = ""
    """Text that each solution begins with, and that the generator continues."""
    temperature: Number = 1.0
    """The sampling temperature. With 0, decoding is greedy."""
    top_p: Annotated[Positive, Field(le=1)] = 0.95
    """The probability mass that nucleus sampling draws from."""
    top_k: Whole | None = None
    """Draw only from this many of the likeliest tokens."""
    max_tokens: Count = 16384
    """The maximum length of a solution, in tokens. A longer one is cut off, and not trained on."""
    stop: Names = ()
    """The strings at which a solution ends. They are not part of it."""
    seed: Whole = 0
    """The seed of the samples. Another one makes them all again."""
    serve: Name | None = None
    """A command that starts an OpenAI-compatible server. It may use {model}, {port} and {gpus}."""
    endpoint: Endpoint | None = None
    """The URL of a running OpenAI-compatible server, which is asked for each model by its name."""
