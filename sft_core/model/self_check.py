"""Chooses the fast path only after seeing it give the plain path's losses, on this very model."""

import logging
from contextlib import closing
from typing import Any

import numpy as np

from sft_core.model import kernels, liger
from sft_core.model.attention import Unsupported
from sft_core.model.paths import ModelPath, PlainPath, TreePath
from sft_core.model.spec import ROUNDING
from sft_core.text.token_rows import Tokens

log = logging.getLogger(__name__)


def choose_path(
    model: Any, ids: np.ndarray, longest: int, wanted: bool
) -> tuple[ModelPath, str | None]:
    """The path to use and, if it is the plain one, why. `ids` are real text to try both on. Leaves
    the model in evaluation mode."""
    model.eval()
    with kernels.without_tf32():
        reason = _why_not_tree(model, ids, longest) if wanted else "train.share_prefixes is off"
    if reason:
        log.log(logging.WARNING if wanted else logging.INFO, "Using the plain path: %s", reason)
        return PlainPath(model), reason
    return TreePath(model), None


def fusing_figures(path: ModelPath) -> dict[str, str | None]:
    """Whose fused operations a chosen path runs and, if they are not Liger's, why."""
    if path.name == "plain" or kernels.come_from_hub():
        return {"fused_by": None, "no_liger_because": None}
    because = liger.unused_because(path.model)
    return {"fused_by": "sft" if because else "liger", "no_liger_because": because}


def probe(ids: np.ndarray, length: int) -> np.ndarray:
    """The first tokens of the real rows, so that a test's losses are of a realistic size."""
    return np.resize(ids[:length], length)


def obstacle_in_config(model: Any, longest: int) -> str | None:
    """What the model's config says that rules out the fast path."""
    config = model.config.get_text_config()
    for setting in ("attention_chunk_size", "window_size"):  # Llama 4's, and GPT-Neo's.
        if 0 < (window := getattr(config, setting, None) or 0) < longest:
            return f"the model attends to {window:,} tokens, and the longest row has {longest:,}"
    return None


def _why_not_tree(model: Any, ids: np.ndarray, longest: int) -> str | None:
    if obstacle := obstacle_in_config(model, longest):
        return obstacle
    text = probe(ids, min(48, max(longest, 12)))
    # The same shape of tree twice, with only the tokens of its other branches changed.
    first, second = _branching(text, shift=1), _branching(text, shift=2)
    expected = np.concatenate(PlainPath(model).losses(first))
    try:
        with liger.on_trial(model), closing(TreePath(model)) as path:
            got, again = path.losses(first), path.losses(second)
    except Unsupported as reason:
        return str(reason)
    except (TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
        return f"the model fails on a tree ({type(error).__name__}: {error})"

    allowed = ROUNDING[str(model.dtype).removeprefix("torch.")] * expected.mean()
    if not (difference := np.abs(np.concatenate(got) - expected).mean()) <= allowed:
        return f"on a tree, the model's losses differ by {difference:.2g} a token"
    if not np.abs(got[0] - again[0]).mean() <= allowed / 10:
        return "on a tree, one branch changes the losses of another"
    return None


def _branching(text: np.ndarray, shift: int) -> list[Tokens]:
    """Three rows: the text, one that shares its first third, and one that shares none of it.
    Every other token has a label, so that the last layer has positions to skip."""
    fork = len(text) // 3
    rows = [text]
    for shared in (fork, 0):
        # Token 0 sorts first, so these come before the text, where a leak would reach the text.
        rest = np.roll(text, shift * fork)[shared + 1 :]
        rows.append(np.concatenate([text[:shared], [0], rest]))
    return [Tokens(ids.astype(np.int32), np.arange(len(ids) - 1, 0, -2)[::-1]) for ids in rows]
