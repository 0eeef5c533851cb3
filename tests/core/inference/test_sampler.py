"""Our own decoding loop, against transformers' `generate` and the model's own probabilities."""

from collections import Counter
from copy import deepcopy
from functools import cache
from random import Random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare
from transformers import (
    AutoModelForCausalLM,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from sft_core.inference import decoding, sampler
from sft_core.inference.decoding import DecodingBatch, choose_decoding
from sft_core.inference.interface import Prompt, Sampling
from sft_core.inference.sampler import Sampler, sampling_probs
from sft_core.model.lora import merged_adapter
from sft_core.text.profile import load_tokenizer
from sft_core.text.turns import end_ids
from tests.support.models import CONFIGS, tiny_model

PROMPTS = [Prompt(key=n, ids=list(range(40, 40 + length))) for n, length in enumerate((3, 21, 9))]


@pytest.fixture
def model(spec):
    return AutoModelForCausalLM.from_pretrained(spec.weights).eval()


def sampled(model, spec, prompts, **sampling):
    samples = []
    Sampler(model, spec, Sampling(**{"max_tokens": 12} | sampling), samples.extend).sample(prompts)
    return sorted(samples)


def times(count, prompts=PROMPTS):
    return [each.but(numbers=tuple(range(count))) for each in prompts]


@pytest.mark.parametrize("architecture", CONFIGS)
def test_greedy_samples_are_those_of_generate_though_rows_are_copied_leave_and_join(
    spec, architecture, monkeypatch
):
    monkeypatch.setattr(sampler, "_MOST_SAMPLES", 4)
    monkeypatch.setattr(decoding, "_SPARE_COLUMNS", 2)
    tokenizer = load_tokenizer(spec.tokenizer)
    model = tiny_model(architecture, tokenizer.get_vocab_size())

    @cache
    def alone(key):
        ids = torch.tensor([PROMPTS[key].ids])
        options = {"do_sample": False, "eos_token_id": end_ids(spec.tokenizer), "pad_token_id": 0}
        new = model.generate(ids, max_new_tokens=12, **options)[0, ids.shape[1] :].tolist()
        return [each for each in new if each not in end_ids(spec.tokenizer)]

    words = (tokenizer.decode([token]) for key in range(3) for token in alone(key)[1:8])
    stop = next(word for word in words if word.isascii())
    samples = sampled(model, spec, times(2), stop=[stop])

    assert [(each.prompt, each.number) for each in samples] == [
        (key, number) for key in range(3) for number in range(2)
    ]
    for each in samples:
        whole = tokenizer.decode(alone(each.prompt), skip_special_tokens=False)
        assert each.text == whole.partition(stop)[0]
    assert any(each.tokens <= 8 and not each.cut_off for each in samples)


def test_a_prompt_is_computed_once_for_all_its_samples(model, spec):
    shapes = []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape))
    samples = sampled(model, spec, times(8), temperature=1, max_tokens=2)

    assert shapes == [(3, 21), (24, 1)]
    assert {(each.tokens, each.cut_off) for each in samples} == {(2, True)}


def test_a_frozen_output_layer_is_not_copied_for_each_prompt(model):
    weight = model.requires_grad_(False).to(torch.bfloat16).lm_head.weight
    batch = DecodingBatch(model, [[40, 41, 42]] * 50, 0)
    with torch.profiler.profile(record_shapes=True) as profile:
        batch.logits()

    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert [*weight.T.shape] in shapes and [50, *weight.T.shape] not in shapes


def test_tokens_are_drawn_as_the_temperature_and_top_k_say(model, spec):
    tokenizer = load_tokenizer(spec.tokenizer)
    samples = sampled(model, spec, times(2000, PROMPTS[:1]), temperature=0.2, top_k=5, max_tokens=1)
    top = model(torch.tensor([PROMPTS[0].ids])).logits[0, -1].double().topk(5)
    expected = Counter()
    for token, chance in zip(top.indices.tolist(), (top.values / 0.2).softmax(0), strict=True):
        expected[tokenizer.decode([token], skip_special_tokens=False)] += 2000 * chance.item()
    counts = Counter(each.text for each in samples)

    assert counts.keys() == expected.keys() and len(expected) > 1
    assert chisquare([counts[text] for text in expected], list(expected.values())).pvalue > 0.01


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 0.95), (700, 0.5), (5000, 1), (None, 1e-6)])
def test_the_chances_are_those_of_transformers_for_flat_and_for_peaked_logits(top_k, top_p):
    torch.manual_seed(0)
    logits = torch.randn(40, 2000, dtype=torch.float64) * torch.linspace(0.1, 8, 40)[:, None]
    expected = logits
    for warper in (
        TemperatureLogitsWarper(0.7),
        TopKLogitsWarper(top_k or 2000),
        TopPLogitsWarper(top_p),
    ):
        expected = warper(None, expected)
    got = sampling_probs(logits, Sampling(max_tokens=1, temperature=0.7, top_k=top_k, top_p=top_p))

    torch.testing.assert_close(got / got.sum(-1, keepdim=True), expected.softmax(-1))


def test_a_sample_depends_on_the_seed_and_not_on_its_batch(model, spec):
    together = sampled(model, spec, times(4), temperature=1)
    alone = [PROMPTS[1].but(numbers=(3,))]

    assert len({each.text for each in together}) == 12
    assert sampled(model, spec, alone, temperature=1) == [together[7]]
    assert sampled(model, spec, alone, temperature=1, seed=1) != [together[7]]


@pytest.mark.parametrize("architecture", ["llama", "mistral", "falcon", "gemma2"])
def test_the_batch_stays_full_and_each_sample_is_what_it_would_be_alone(
    spec, architecture, monkeypatch
):
    model = tiny_model(architecture, load_tokenizer(spec.tokenizer).get_vocab_size())
    random, options = Random(0), {"temperature": 1, "stop": ["e"], "max_tokens": 30}
    ids = (random.choices(range(40, 90), k=random.randint(2, 30)) for _ in range(20))
    prompts = times(2, [Prompt(key=key, ids=each) for key, each in enumerate(ids)])
    monkeypatch.setattr(sampler, "_MOST_SAMPLES", 1)
    alone, shapes = sampled(model, spec, prompts, **options), []
    monkeypatch.setattr(sampler, "_MOST_SAMPLES", 8)
    monkeypatch.setattr(decoding, "_SPARE_COLUMNS", 3)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))

    assert sampled(model, spec, prompts, **options) == alone
    last_prompt = max(at for at, (_, width) in enumerate(shapes) if width > 1)
    assert {rows for rows, width in shapes[:last_prompt] if width == 1} == {7, 8}
    assert sum(rows for rows, width in shapes if width > 1) == len(prompts)


def test_none_joins_a_batch_that_one_long_sample_would_fill_with_padding(model, spec, monkeypatch):
    monkeypatch.setattr(sampler, "_MOST_SAMPLES", 8)
    monkeypatch.setattr(sampler, "_CHEAP_WIDTH", 10)
    prompts, widths = [Prompt(key=9, ids=[50] * 200), *times(8, PROMPTS[:1])], []

    def note(_model, _inputs, options):
        widths.append(tuple(options["attention_mask"].shape))

    model.register_forward_pre_hook(note, with_kwargs=True)

    assert len(sampled(model, spec, prompts)) == 9
    assert {rows for rows, width in widths if width >= 200} == {1}


def test_an_adapter_is_merged_while_sampling_and_leaves_the_weights_as_they_were(model, spec):
    get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    before, calls = deepcopy(model.state_dict()), []
    expected = sampled(model, spec, times(2), temperature=1)
    adapter = model.model.layers[0].mlp.up_proj.lora_A["default"]
    adapter.register_forward_hook(lambda *_: calls.append(1))
    with merged_adapter(model):
        assert sampled(model, spec, times(2), temperature=1) == expected and not calls

    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())
    assert sampled(model, spec, times(2), temperature=1) == expected and calls


def test_running_out_of_memory_loses_and_repeats_no_sample(model, spec):
    options = {"temperature": 1, "stop": ["e", "a"]}
    expected, failures = sampled(model, spec, times(8), **options), []

    def run_out(_module, ids):
        if 8 < len(ids[0]) < 20:
            failures.append(len(ids[0]))
            raise torch.OutOfMemoryError

    model.model.embed_tokens.register_forward_pre_hook(run_out)

    assert sampled(model, spec, times(8), **options) == expected and failures


@pytest.mark.parametrize("ids", [[5], list(range(20, 50))])
def test_decoding_is_checked_however_few_tokens_the_probe_has(model, ids):
    assert choose_decoding(model, ids) is DecodingBatch
