"""Showing which tokens are trained."""

from collections.abc import Sequence
from itertools import groupby

from tokenizers import Tokenizer

# Marks as well as colour, so that a mask can be read in a log, or by someone colour-blind.
OPEN, CLOSE = "⟦", "⟧"


def stretches(
    tokenizer: Tokenizer, ids: Sequence[int], trained: Sequence[bool]
) -> list[tuple[str, bool]]:
    """The text of the ids, in runs that are trained or not."""
    runs, end, shown = [], 0, ""
    for is_trained, members in groupby(trained):
        end += len(list(members))
        # From the start each time: decoded alone, a run could lose its leading space.
        text = tokenizer.decode(list(ids[:end]), skip_special_tokens=False)
        runs.append((text[len(shown) :], is_trained))
        shown = text
    return runs


def marked(runs: Sequence[tuple[str, bool]]) -> str:
    return "".join(f"{OPEN}{text}{CLOSE}" if trained else text for text, trained in runs)


def without_middle(text: str, at_each_end: int, gap: str = " […] ") -> str:
    return text if len(text) <= 2 * at_each_end else text[:at_each_end] + gap + text[-at_each_end:]


def bars(counts: dict[str, int], width: int = 30) -> str:
    most, margin = max(counts.values(), default=0), max(map(len, counts), default=0)
    return "\n".join(
        f"{name:>{margin}} {'█' * -(-width * count // most):<{width}} {count:,}"
        for name, count in counts.items()
    )
