"""A hand-written TRL script, given every advantage.

It gets the rows already tokenized, runs without DeepSpeed, activation checkpointing or autocast,
and is tried under each way of batching that keeps the batch size. On a GPU it has Liger's
kernels, if they are installed, and FlashAttention without padding. For preference pairs it is
`DPOTrainer`, with its reference precomputed, which cannot do without padding.
"""

import gc
import resource
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from sft_core.base.frozen import Frozen
from sft_core.config.settings import LoraSettings, Recipe
from sft_core.host.hardware import gpus, precision_for
from sft_core.host.workers import Worker, run_workers, serve_job
from sft_core.model import kernels
from sft_core.model.attention import _flash_kernel
from sft_core.store.outputs import Figures
from sft_core.text.token_rows import TokenRows

BATCHINGS: dict[str, dict[str, Any]] = {
    "padded": {},
    "grouped by length": {"train_sampling_strategy": "group_by_length"},
    "padding-free": {"padding_free": True},
}
FLASH = "padding-free FlashAttention"
_VARLEN = "varlen"


class Variant(NamedTuple):
    batching: str
    micro_batch_size: int
    cudnn: bool = True
    """On an H100, cuDNN builds a plan for each shape, so TRL pads to 128 tokens by itself. Without
    cuDNN, which is how sft runs, it can pad to 8."""

    @property
    def padding(self) -> dict[str, int]:
        return {} if self.cudnn else {"pad_to_multiple_of": 8}


def variants(micro_batch_sizes: tuple[int, ...], cuda: bool, flash: bool = False) -> list[Variant]:
    return [Variant(FLASH, size) for size in micro_batch_sizes if flash] + [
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
    liger: bool


def job_for(
    recipe: Recipe, ways: list[Variant], warm_up: int, steps: int, **folders: Path
) -> TrlJob:
    return TrlJob(
        dtype=precision_for(recipe),
        lora=recipe.lora,
        batch_size=recipe.train.batch_size,
        warm_up=warm_up,
        variants=ways,
        steps=steps,
        liger=bool(gpus() and find_spec("liger_kernel")),
        **folders,
    )


def measure_in_worker(job: TrlJob, folder: Path) -> Figures:
    environment = {"PYTHONPATH": ":".join([str(Path(__file__).parent.parent), *sys.path])}
    environment |= {"CUDA_VISIBLE_DEVICES": gpus()[0].uuid} if gpus() else {}
    return run_workers([Worker(["-m", __name__], job, environment)], folder)[0]


def _varlen_attention(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    """What `flash_attention_2` does with a padding-free batch, by torch's copy of that kernel.
    TRL's collator says where the rows begin."""
    heads_THD = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    rows = (
        options[each] for each in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
    )
    window = (options.get("sliding_window") or 0) - 1, 0
    output_THD = _flash_kernel()(*heads_THD, *rows, scale=options["scaling"], window_size=window)
    return output_THD[None], None


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[tuple[float, float]] = []
        self.losses: list[float] = []

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.marks.append((logs["num_tokens"], time.perf_counter()))
            self.losses.append(logs["loss"])


class _TokenizedDpoTrainer(DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any, **__: Any) -> Dataset:
        return dataset

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns.append("length")  # To group by.


def _pairs(rows: TokenRows) -> Iterator[dict[str, Any]]:
    for example in range(len(rows)):
        [(chosen, targets)], [(rejected, _)] = rows.sequences(example), rows.choices(example)
        prompt = targets[0]
        yield {
            "prompt_ids": chosen[:prompt].tolist(),
            "chosen_ids": chosen[prompt:].tolist(),
            "rejected_ids": rejected[prompt:].tolist(),
            "length": max(len(chosen), len(rejected)),
        }


def _dataset(rows: TokenRows) -> Dataset:
    if rows.has_pairs:
        return Dataset.from_list(list(_pairs(rows)))
    columns: dict[str, list[np.ndarray]] = {"input_ids": [], "labels": []}
    for example in range(len(rows)):
        for ids, targets in rows.sequences(example):
            columns["input_ids"].append(ids)
            columns["labels"].append(np.where(np.isin(range(len(ids)), targets), ids, -100))
    return Dataset.from_dict(columns)


def measure(job: TrlJob) -> Figures:
    # The Hub's kernels need a network, and transformers would undo Liger's norms to put them in.
    kernels.configure(hub_kernels=False)
    cuda, dataset = torch.cuda.is_available(), _dataset(rows := TokenRows(job.rows))
    own: dict[str, Any] = {"dataset_kwargs": {"skip_prepare_dataset": True}}
    config, trainer = SFTConfig, SFTTrainer
    if rows.has_pairs:
        config, trainer, own = DPOConfig, _TokenizedDpoTrainer, {"precompute_ref_log_probs": True}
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
    AttentionInterface.register(_VARLEN, _varlen_attention)
    rates, step_rates, losses = [], [], []
    for variant in job.variants:
        batching, micro_batch_size, cudnn = variant
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        base.set_attn_implementation(_VARLEN if batching == FLASH else "sdpa")
        arguments = config(
            output_dir="trl",
            use_cpu=not cuda,
            bf16=False,
            use_liger_kernel=job.liger,
            activation_checkpointing=False,
            per_device_train_batch_size=micro_batch_size,
            gradient_accumulation_steps=job.batch_size // micro_batch_size,
            num_train_epochs=1,
            max_steps=job.steps,
            logging_steps=1,
            save_strategy="no",
            max_length=None,
            **own,
            **BATCHINGS["padding-free" if batching == FLASH else batching] | variant.padding,
        )
        clock, tokenizer = _Clock(), AutoTokenizer.from_pretrained(job.tokenizer)
        try:
            trainer(
                model,
                args=arguments,
                train_dataset=dataset,
                processing_class=tokenizer,
                callbacks=[clock],
            ).train()
        except torch.OutOfMemoryError:
            clock.marks.clear()
        timed = np.diff(np.reshape(clock.marks[job.warm_up - 1 :], (-1, 2)), axis=0)
        tokens, seconds = timed.T
        rates.append(tokens.sum() / seconds.sum() if clock.marks else 0)
        step_rates.append((tokens / seconds).tolist())
        losses.append(clock.losses)
        if "ref" in model.peft_config:  # `DPOTrainer` has added it.
            model.delete_adapter("ref")
        model.zero_grad()
        gc.collect()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if cuda else resident
    return {"rates": rates, "step_rates": step_rates, "losses": losses, "peak": peak}


if __name__ == "__main__":
    serve_job(TrlJob, measure)
