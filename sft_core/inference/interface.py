"""What goes into an engine and what comes out, as types that need no torch."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from tokenizers import Tokenizer

from sft_core.base.digests import digest_of
from sft_core.base.frozen import Document, Frozen
from sft_core.data.example import Message
from sft_core.text.encoding import Masked
from sft_core.text.profile import Profile
from sft_core.text.token_rows import Tokens

MAX_NEW_TOKENS = 256
"""Of a response in a prediction, unless its caller asks for another limit."""

Sequences = Sequence[Tokens]
"""A row to compute losses for: sequences that go through the model together, such as one prompt
followed by each of its choices."""


SampleName = tuple[int, int]
"""Its prompt's key, and its number."""
Watch = Callable[[dict[SampleName, str]], Collection[SampleName]]
"""Gets the text so far of each unfinished sample, and returns those that are to be cut off."""


def continuations(prompt: Sequence[int] | np.ndarray, choices: list[list[int]]) -> list[Tokens]:
    """A sequence for each choice, as the held-out rows have them."""
    start = np.asarray(prompt).tolist()
    return [Tokens.spanning(*Masked.continuing(start, choice)) for choice in choices]


class Losses(NamedTuple):
    by_row: list[np.ndarray]
    """For each row, the summed loss of each of its sequences: minus its log-likelihood."""
    positions: int
    """How many went through the model. Fewer than the tokens, where prefixes were shared."""


class Prompt(Frozen):
    """What samples are to continue."""

    key: int
    """Its name in the bank, below 2**63."""
    ids: list[int] = []
    messages: list[Message] = []
    """For a chat API, in place of the ids."""
    numbers: tuple[int, ...] = (0,)
    """Which of its samples to make."""

    @classmethod
    def of(cls, ids: list[int], count: int = 1) -> Self:
        """Named for its ids, so that its samples are the same in any batch."""
        return cls(key=int(digest_of(ids), 16) % 2**63, ids=ids, numbers=tuple(range(count)))


class Sampling(Frozen):
    """How to draw samples. Every field that is set goes into the name of their bank."""

    max_tokens: int
    temperature: float = 0
    top_p: float = 1
    top_k: int | None = None
    stop: tuple[str, ...] = ()
    seed: int | None = None
    prefill: str | None = None
    """Text at the end of each prompt, which the samples continue."""

    def seed_of(self, prompt: Prompt, number: int) -> int:
        """Each sample has its own, so it does not depend on the others in its batch."""
        return int(digest_of([self.seed or 0, prompt.key, number]), 16) % 2**31

    def room_after(self, prompt: Prompt, profile: Profile) -> int:
        """The most tokens that a sample of this prompt may have."""
        if profile.max_length is None:
            return self.max_tokens
        return min(self.max_tokens, profile.max_length - len(prompt.ids))

    def text_of(self, tokens: list[int], prompt: Prompt, tokenizer: Tokenizer) -> str:
        """What was written after the prompt, with its special tokens."""
        # A SentencePiece tokenizer drops the space before a text's first word.
        before = prompt.ids[-4:] if self.prefill else []
        decode = partial(tokenizer.decode, skip_special_tokens=False)
        return decode(before + tokens)[len(decode(before)) :]

    def settled(self, text: str) -> str:
        """Of an unfinished text, the part that stays: not half a character, or half a stop text."""
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        starts = (stop[:length] for stop in self.stop for length in range(1, len(stop)))
        return text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))

    def before_stop(self, text: str) -> str:
        ends = [at for stop in self.stop if (at := text.find(stop)) >= 0]
        return text[: min(ends, default=None)]


class TaskPin(Frozen):
    """A task of `lm-eval` as it was when the run began."""

    digest: str
    """Of its documents, its configuration and code, and the version of `lm-eval`."""
    metrics: dict[str, bool]
    """For each, whether it is a mean over documents. Only that can have an interval."""


class TaskMetric(Frozen):
    value: float
    higher_is_better: bool
    by_document: list[float] | None
    """Set if `value` is a mean of numbers from 0 to 1, for which there is an interval."""


class Results(Document):
    """A model's figures on one task of `lm-eval`."""

    measures: dict[str, TaskMetric]
