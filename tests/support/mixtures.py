"""A mixture of experts with adapted experts, and transformers' own loss on a whole padded batch."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from sft_core.text.token_rows import TokenRows
from sft_core.training.batching import BatchSchedule

EXPERTS = {"lora": {"rank": 4, "dropout": 0, "modules": ["q_proj", "experts"]}}
# ZeRO-3 keeps small weights whole, and here every weight is small.
SHARDED = {
    "zero_stage": 3,
    "deepspeed": {"zero_optimization": {"stage3_param_persistence_threshold": 0}},
}


def with_adapted_experts(model):
    """Adds PEFT's LoRA, in place, to each stack of experts and to the queries. B is not zero."""
    stacks = [
        name
        for name, each in model.named_parameters()
        if each.ndim == 3 and ("expert" in name or "moe" in name) and "bias" not in name
    ]
    queries = [name for name, _ in model.named_modules() if name.endswith("q_proj")]
    if stacks:
        get_peft_model(model, LoraConfig(r=4, target_modules=queries, target_parameters=stacks))
    for name, each in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(each, std=0.05)
    return model


def own_output(model, sequences):
    ids = [torch.tensor(each.ids, dtype=torch.long) for each in sequences]
    labels = [torch.full_like(row, -100) for row in ids]
    for row, own, sequence in zip(ids, labels, sequences, strict=True):
        own[sequence.targets] = row[sequence.targets]
    return model(
        input_ids=pad_sequence(ids, batch_first=True),
        attention_mask=pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
        labels=pad_sequence(labels, batch_first=True, padding_value=-100),
        output_router_logits=True,
        use_cache=False,
    )


def trained_model(job, folder):
    if not job.settings.lora:
        return AutoModelForCausalLM.from_pretrained(folder)
    base = AutoModelForCausalLM.from_pretrained(job.weights)
    return PeftModel.from_pretrained(base, folder, is_trainable=True).eval()


def _weights_of(model):
    return torch.cat([each.detach().flatten() for each in model.parameters() if each.requires_grad])


def assert_matches_sgd_on_the_whole_batch(trained, coefficient):
    job, rows = trained.job, TokenRows(trained.job.rows)
    model = trained_model(job, job.start or job.weights)
    start, losses, of_routers = _weights_of(model), [], []
    (model.get_base_model() if job.start else model).router_aux_loss_coef = coefficient
    schedule = BatchSchedule(rows.examples["group"], job.settings.batch_size, job.settings.seed)
    optimizer = torch.optim.SGD(model.parameters(), job.settings.learning_rate)
    for step in range(job.settings.max_steps):
        output = own_output(model, [rows.sequences(each)[0] for each in schedule.examples(step)])
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append((output.loss - coefficient * output.aux_loss).item())
        of_routers.append(output.aux_loss.item())

    got, expected = (
        _weights_of(each) - start for each in (trained_model(job, job.output / "model"), model)
    )
    assert trained.history("loss") == pytest.approx(losses, rel=1e-5)
    assert trained.history("router_loss") == pytest.approx(of_routers * bool(coefficient), rel=1e-5)
    assert (got - expected).norm() / expected.norm() < 1e-5
