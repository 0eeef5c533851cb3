"""How an engine generates: a padded batch at a time, with transformers' `generate`."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from sft_core.host.workers import heartbeat
from sft_core.inference.generation import Completion, Sampling
from sft_core.model.paths import input_device
from sft_core.model.spec import ModelSpec
from sft_core.text.endings import end_ids
from sft_core.text.profile import Profile


def complete(
    model: Any, spec: ModelSpec, sampling: Sampling, batch: list[tuple[int, list[int]]]
) -> list[Completion]:
    """`batch` has each prompt's index and ids."""
    tokenizer, ends = _tokenizer(spec.tokenizer, spec.runtime.trust_remote_code)
    indices, prompts = zip(*batch, strict=True)
    width = max(map(len, prompts))
    ids = torch.tensor([ends[:1] * (width - len(each)) + each for each in prompts])
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts])
    room = (Profile.read(spec.tokenizer).max_length or width + sampling.max_tokens) - width
    # In place of the model's own defaults, which may hold a top-k or a repetition penalty.
    random = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
    config = GenerationConfig(
        max_new_tokens=max(1, min(sampling.max_tokens, room)),
        do_sample=sampling.temperature > 0,
        **(random if sampling.temperature else {}),
        repetition_penalty=1.0,
        eos_token_id=ends,
        pad_token_id=ends[0],
        stop_strings=list(sampling.stop) or None,
        use_cache=True,
    )
    torch.manual_seed(indices[0])
    written = model.generate(
        input_ids=ids.to(input_device(model)),
        attention_mask=mask.to(input_device(model)),
        generation_config=config,
        tokenizer=tokenizer,
        logits_processor=[_with_heartbeat],
    )
    completions = []
    for index, tokens in zip(indices, written[:, width:].tolist(), strict=True):
        length = next((at for at, token in enumerate(tokens) if token in ends), len(tokens))
        text = tokenizer.decode(tokens[:length], clean_up_tokenization_spaces=False)
        stopped = any(stop in text for stop in sampling.stop)
        ended = length < len(tokens) and not stopped  # What follows a stop is only padding.
        count, cut_off = length + ended, not (ended or stopped)
        completions.append(Completion(index=index, text=text, tokens=count, cut_off=cut_off))
    return completions


@lru_cache(maxsize=1)
def _tokenizer(folder: Path, trust_remote_code: bool) -> tuple[Any, list[int]]:
    """And the ids that end a completion."""
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    return tokenizer, end_ids(folder)


def _with_heartbeat(_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    heartbeat()
    return scores
