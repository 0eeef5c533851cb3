"""Writes a share of the completions, with transformers' `generate`."""

import logging
from functools import partial
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from sft_core.host.workers import heartbeat, serve_job
from sft_core.inference.generation import Completion, GenerationJob, finished, note_finished
from sft_core.model.loading import load_finished
from sft_core.model.out_of_memory import in_halves
from sft_core.model.paths import input_device
from sft_core.store.outputs import Figures
from sft_core.text.endings import end_ids
from sft_core.text.profile import Profile

log = logging.getLogger("sft_core.inference.generation_worker")

_BATCH = 16


def write(job: GenerationJob) -> Figures:
    model, done = load_finished(job), finished(job.work)
    tokenizer = AutoTokenizer.from_pretrained(
        job.tokenizer, trust_remote_code=job.runtime.trust_remote_code
    )
    by_length = sorted(range(len(job.prompts)), key=lambda index: len(job.prompts[index]))
    size = min(_BATCH, -(-len(by_length) // job.shards))
    batches = [by_length[start : start + size] for start in range(0, len(by_length), size)]
    own = batches[job.shard :: job.shards]
    for number, batch in enumerate(own, start=1):
        if batch := [index for index in batch if index not in done]:
            note_finished(job.work, in_halves(partial(_complete, job, model, tokenizer), batch))
        if job.shard == 0 and len(own) > 1:
            log.info(f"generated {number / len(own):.0%}")
    return {}


def _complete(job: GenerationJob, model: Any, tokenizer: Any, batch: list[int]) -> list[Completion]:
    sampling, ends = job.sampling, end_ids(job.tokenizer)
    prompts = [job.prompts[index] for index in batch]
    width = max(map(len, prompts))
    ids = torch.tensor([ends[:1] * (width - len(each)) + each for each in prompts])
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts])
    room = (Profile.read(job.tokenizer).max_length or width + sampling.max_tokens) - width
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
    torch.manual_seed(batch[0])
    written = model.generate(
        input_ids=ids.to(input_device(model)),
        attention_mask=mask.to(input_device(model)),
        generation_config=config,
        tokenizer=tokenizer,
        logits_processor=[_beating],
    )
    completions = []
    for index, tokens in zip(batch, written[:, width:].tolist(), strict=True):
        length = next((at for at, token in enumerate(tokens) if token in ends), len(tokens))
        text = tokenizer.decode(tokens[:length], clean_up_tokenization_spaces=False)
        stopped = any(stop in text for stop in sampling.stop)
        ended = length < len(tokens) and not stopped  # What follows a stop is only padding.
        completions.append(
            Completion(
                index=index, text=text, tokens=length + ended, cut_off=not (ended or stopped)
            )
        )
    return completions


def _beating(_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    heartbeat()
    return scores


if __name__ == "__main__":
    serve_job(GenerationJob, write)
