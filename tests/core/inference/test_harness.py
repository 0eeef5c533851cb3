"""The answers to a generative task, against those that the harness itself writes one at a time."""

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from sft_core.host.hardware import Device
from sft_core.inference.harness import BatchedModel

QUESTIONS = [f"What is {n} + {7 * n}?" + " Think." * (n % 5) for n in range(24)]


@pytest.fixture
def on_a_gpu(spec):
    """The model stays on the CPU."""
    device = Device(name="H100", memory=80 << 30, capability=9.0)
    return spec.but(runtime=spec.runtime.but(device=device))


@pytest.fixture
def parts(spec):
    model = AutoModelForCausalLM.from_pretrained(spec.weights).eval()
    return model, AutoTokenizer.from_pretrained(spec.tokenizer)


def answers(wrapped, **options):
    options = {"max_gen_toks": 12, "do_sample": False} | options
    requests = [Instance("generate_until", {}, (text, options), 0) for text in QUESTIONS]
    return wrapped.generate_until(requests, disable_tqdm=True)


def alone(model, tokenizer, **options):
    return answers(HFLM(model, tokenizer=tokenizer, batch_size=1), **options)


def batch_sizes(model):
    sizes = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: sizes.append(len(ids[0])))
    return sizes


def test_on_a_gpu_all_are_written_at_once_and_each_ends_at_its_own_stop(parts, on_a_gpu):
    """One of the stops is a special token, which the harness cannot cut an answer at."""
    model, tokenizer = parts
    special = tokenizer.convert_tokens_to_ids("<|im_start|>")
    with torch.no_grad():
        model.lm_head.weight[special] *= 3
    until = ["<|im_start|>", "e"]
    expected = alone(model, tokenizer, until=until)
    assert expected != alone(model, tokenizer, until=until[1:]) and len(set(expected)) > 4
    sizes = batch_sizes(model)

    assert answers(BatchedModel(model, on_a_gpu, tokenizer, {}), until=until) == expected
    assert set(sizes) == {len(QUESTIONS)}


def test_running_out_of_memory_halves_the_batch_and_changes_no_answer(parts, on_a_gpu):
    model, tokenizer = parts
    expected, sizes = alone(model, tokenizer), batch_sizes(model)

    def run_out(_layer, inputs):
        if len(inputs[0]) > 7 and inputs[0].shape[1] == 1:  # Once it has begun to write.
            raise torch.OutOfMemoryError

    model.model.embed_tokens.register_forward_pre_hook(run_out)

    assert answers(BatchedModel(model, on_a_gpu, tokenizer, {})) == expected
    assert set(sizes) == {24, 12, 6}


def test_an_option_that_would_count_the_padding_gets_none(parts, on_a_gpu):
    model, tokenizer = parts
    options = {"max_length": len(tokenizer.encode(max(QUESTIONS, key=len))) + 1}
    wrapped = BatchedModel(model, on_a_gpu, tokenizer, {})

    assert answers(wrapped, **options) == alone(model, tokenizer, **options)
    assert wrapped.batch_size == "auto"  # For likelihoods, which it sizes by the real rows.
