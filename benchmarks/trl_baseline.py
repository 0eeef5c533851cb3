"""A hand-written TRL script, given every advantage.

It gets the rows already tokenized, runs without DeepSpeed, activation checkpointing or autocast,
and is tried under each way of batching that keeps the batch size.
"""

import gc
import resource
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from sft_core.base.frozen import Frozen
from sft_core.config.settings import LoraSettings
from sft_core.host.workers import serve_job
from sft_core.store.outputs import Figures
from sft_core.text.token_rows import TokenRows

BATCHINGS: dict[str, dict[str, Any]] = {
    "padded": {},
    "grouped by length": {"train_sampling_strategy": "group_by_length"},
    "padding-free": {"padding_free": True},
}


class Variant(NamedTuple):
    batching: str
    micro_batch_size: int
    cudnn: bool = True
    """On an H100, cuDNN builds a plan for each shape, so TRL pads to 128 tokens by itself. Without
    cuDNN, which is how sft runs, it can pad to 8."""

    @property
    def padding(self) -> dict[str, int]:
        return {} if self.cudnn else {"pad_to_multiple_of": 8}


def variants(micro_batch_sizes: tuple[int, ...], cuda: bool) -> list[Variant]:
    return [
        Variant(batching, size, cudnn)
        for size in micro_batch_sizes
        # Alone in its batch, a row has no padding to be rid of.
        for batching in (BATCHINGS if size > 1 else ["padded"])
        for cudnn in ([True, False] if cuda else [True])
    ]


class TrlJob(Frozen):
    rows: Path
    weights: Path
    tokenizer: Path
    dtype: str
    lora: LoraSettings
    batch_size: int
    warm_up: int
    variants: list[Variant]
    steps: int
    """-1 for a whole epoch."""


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[tuple[float, float]] = []

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.marks.append((logs["num_tokens"], time.perf_counter()))


def _dataset(rows: TokenRows) -> Dataset:
    columns: dict[str, list[np.ndarray]] = {"input_ids": [], "labels": []}
    for example in range(len(rows)):
        for ids, targets in rows.sequences(example):
            columns["input_ids"].append(ids)
            columns["labels"].append(np.where(np.isin(range(len(ids)), targets), ids, -100))
    return Dataset.from_dict(columns)


def measure(job: TrlJob) -> Figures:
    cuda, dataset = torch.cuda.is_available(), _dataset(TokenRows(job.rows))
    lora = LoraConfig(
        r=job.lora.rank,
        lora_alpha=job.lora.alpha,
        lora_dropout=job.lora.dropout,
        target_modules=list(job.lora.modules),
        task_type="CAUSAL_LM",
    )
    base = AutoModelForCausalLM.from_pretrained(
        job.weights, dtype=getattr(torch, job.dtype), device_map="cuda" if cuda else None
    )
    model = get_peft_model(base, lora, autocast_adapter_dtype=False)
    rates = []
    for variant in job.variants:
        batching, micro_batch_size, cudnn = variant
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        arguments = SFTConfig(
            output_dir="trl",
            use_cpu=not cuda,
            bf16=False,
            activation_checkpointing=False,
            per_device_train_batch_size=micro_batch_size,
            gradient_accumulation_steps=job.batch_size // micro_batch_size,
            num_train_epochs=1,
            max_steps=job.steps,
            logging_steps=1,
            save_strategy="no",
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
            **BATCHINGS[batching] | variant.padding,
        )
        clock, tokenizer = _Clock(), AutoTokenizer.from_pretrained(job.tokenizer)
        try:
            SFTTrainer(
                model,
                arguments,
                train_dataset=dataset,
                processing_class=tokenizer,
                callbacks=[clock],
            ).train()
            tokens, seconds = np.subtract(clock.marks[-1], clock.marks[job.warm_up - 1])
            rates.append(tokens / seconds)
        except torch.OutOfMemoryError:
            rates.append(0)
        model.zero_grad()
        gc.collect()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"rates": rates, "peak": torch.cuda.max_memory_allocated() if cuda else resident}


if __name__ == "__main__":
    serve_job(TrlJob, measure)
