"""Whether a base model can write the token that ends a turn.

If that token's row of the output layer was never trained, no adapter on other layers can make it
the likeliest, and the model would never stop writing. Its loss would fall all the same.
"""

from pathlib import Path
from typing import Any

import deepspeed
import numpy as np
import torch

from sft_core.base.errors import BadInput
from sft_core.text.endings import end_ids
from sft_core.text.profile import load_tokenizer
from sft_core.text.token_rows import TokenRows

_SAMPLE = 4096
# Distances between rows of the output layer, as a share of the usual distance.
_NEAR_ZERO = 0.05
_NEAR_COPY = 0.1


def check_end_tokens(model: Any, rows: TokenRows, tokenizer: Path) -> None:
    # A classifier never has to stop writing.
    sample = [each for each in rows.stable_sample(_SAMPLE) if rows.examples["label"][each] < 0]
    if not sample:
        return
    weight = model.get_output_embeddings().weight
    last_ids = {int(each.ids[-1]) for example in sample for each in rows.sequences(example)}
    used = [each for each in end_ids(tokenizer) if each in last_ids]
    spread = getattr(model.config.get_text_config(), "initializer_range", 0.02)
    with deepspeed.zero.GatheredParameters([weight]):
        untrained = [each for each in used if is_untrained(weight.detach(), each, spread)]
    if untrained:
        token = load_tokenizer(tokenizer).id_to_token(untrained[0])
        raise BadInput(
            f"model.name: the model was never trained on {token}, which ends each turn, and this "
            "LoRA cannot teach it that token, so it would never stop writing. Add embed_tokens and "
            "lm_head to lora.modules, train every weight (--set lora.rank=0), start from the "
            "instruct model, or name a model.chat_template that ends its turns with the model's "
            "own end-of-text token."
        )


def is_untrained(weight: torch.Tensor, token: int, initial_spread: float) -> bool:
    """Whether the token's row looks untrained: zero, the mean (from a resize), still as it was
    initialized, or a near copy of other unused rows. If all rows are random, none counts."""
    picked = np.linspace(0, len(weight) - 1, min(len(weight), _SAMPLE)).astype(int)
    sample, row = weight[picked].float(), weight[token].float()
    centre, lengths = sample.mean(0), sample.norm(dim=1)
    usual_distance = (sample - centre).norm(dim=1).median()
    from_zero, from_mean = row.norm() / lengths.median(), (row - centre).norm() / usual_distance
    if min(from_zero, from_mean) < _NEAR_ZERO:
        return True

    drawn, noise = initial_spread * len(row) ** 0.5, 4 / (2 * len(row)) ** 0.5
    as_drawn = ((torch.cat([lengths, row.norm()[None]]) / drawn) - 1).abs() < noise
    is_aimless = torch.cosine_similarity(row, centre, dim=0).abs() < 4 / len(row) ** 0.5
    if as_drawn[-1] and is_aimless and as_drawn.float().mean() < 0.02:
        return True

    distances = torch.cat([(block.float() - row).norm(dim=1) for block in weight.split(_SAMPLE)])
    twins = int((distances < _NEAR_COPY * usual_distance).sum()) - 1
    return twins > 1  # One twin may be a deliberate copy of the end-of-text token's row.
