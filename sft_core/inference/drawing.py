"""The chance of each next token, by what the recipe says and nothing else. A model's own defaults
may hold a repetition penalty."""

from torch import Tensor

from sft_core.inference.generation import Sampling

# Sorting a whole vocabulary can take longer than the model does, and these few nearly always do.
_LIKELIEST = 512


def chances(logits_BV: Tensor, sampling: Sampling) -> Tensor:
    """For a temperature above 0. They add up to less than 1 if `top_p` leaves tokens out."""
    logits_BV, vocabulary = logits_BV / sampling.temperature, logits_BV.shape[1]
    if sampling.top_k:
        lowest_B1 = logits_BV.topk(min(sampling.top_k, vocabulary)).values[:, -1:]
        logits_BV.masked_fill_(logits_BV < lowest_B1, float("-inf"))
    chances_BV = logits_BV.softmax(-1)
    if sampling.top_p == 1:
        return chances_BV
    likeliest = chances_BV.topk(min(_LIKELIEST, vocabulary)).values
    lowest_B1, is_flat = _last_needed(likeliest, sampling.top_p), likeliest.sum(-1) < sampling.top_p
    in_order = chances_BV[is_flat].sort(descending=True).values
    lowest_B1[is_flat] = _last_needed(in_order, sampling.top_p)
    return chances_BV.masked_fill_(chances_BV < lowest_B1, 0)


def _last_needed(descending: Tensor, total: float) -> Tensor:
    """In each row, the chance with which the sum reaches `total`."""
    before = (descending.cumsum(-1) < total).sum(-1, keepdim=True)
    return descending.gather(-1, before.clamp_(max=descending.shape[1] - 1))
