"""An engine keeps its model merged or patched from call to call, and no other call can tell."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners import lora
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, PreTrainedModel

from sft_core.inference import losses
from sft_core.inference.engine import Engine
from sft_core.inference.interface import Prompt, Sampling, continuations
from sft_core.text.token_rows import Tokens
from tests.support.models import own_losses

IDS = list(range(40, 100))
SHORT, LONG = (continuations(IDS[:length], [[7], [8]]) for length in (9, 60))


@pytest.fixture(scope="module")
def specs(spec, tmp_path_factory):
    """Two adapters of one base."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = AutoModelForCausalLM.from_pretrained(spec.weights)
        get_peft_model(model, config).save_pretrained(folder)
    return [spec.but(adapter=folder) for folder in folders]


@pytest.fixture
def engine(specs):
    (engine := Engine()).use(specs[0])
    return engine


def by_peft(spec):
    model = AutoModelForCausalLM.from_pretrained(spec.weights)
    return PeftModel.from_pretrained(model, spec.adapter).eval().requires_grad_(False)


def generated(engine):
    samples = []
    engine.generate([Prompt(key=0, ids=IDS)], Sampling(max_tokens=6), samples.extend)
    return samples


def calls_of(monkeypatch, kind, method):
    calls, own = [], getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *a, **k: calls.append(a[0]) or own(*a, **k))
    return calls


def assert_losses_are_those_of(model, engine):
    for row, found in zip((SHORT, LONG), engine.losses([SHORT, LONG], True).by_row, strict=True):
        assert found == pytest.approx([own_losses(model, each).item() for each in row], rel=1e-5)


def test_an_adapter_is_merged_once_for_all_batches_and_jobs(engine, specs, monkeypatch):
    merged = calls_of(monkeypatch, lora.Linear, "merge")
    first = generated(engine)
    engine.use(specs[0])

    assert generated(engine) == generated(engine) == first
    assert len(merged) == len(set(merged)) == 2 * 7


def test_a_model_is_patched_once_for_all_batches(engine, specs, monkeypatch):
    expected = by_peft(specs[0])
    engine.losses([SHORT])
    patched = calls_of(monkeypatch, PreTrainedModel, "set_attn_implementation")
    for _ in range(3):
        assert_losses_are_those_of(expected, engine)

    assert not patched


def test_the_self_check_runs_once_for_each_adapter_that_is_loaded(engine, specs, monkeypatch):
    checks = calls_of(monkeypatch, losses, "choose_path")
    for spec in (specs[0], specs[0], specs[1]):
        engine.use(spec)
        assert engine.plain_because(np.array(IDS), 60) is None
        engine.losses([SHORT])

    assert len(checks) == 2


def test_rows_take_each_path_in_turn_for_a_model_whose_chunk_some_outgrow(engine, specs):
    engine.model.config.attention_chunk_size = 56
    for _ in range(2):
        assert_losses_are_those_of(by_peft(specs[0]), engine)

    assert "attends to 56 tokens" in engine.plain_because(np.array(IDS), 61)


def test_verdicts_samples_and_losses_in_any_order_are_those_of_a_new_engine(specs):
    row = [Tokens.spanning(IDS, [(10, 20)])]
    calls = [
        generated,
        lambda engine: engine.losses([LONG], in_float32=True).by_row[0].tolist(),
        lambda engine: engine.losses([row]).by_row[0].item(),
        lambda engine: engine.losses([row], plain=True).by_row[0].item(),
        lambda engine: engine.model(torch.tensor([IDS])).logits.tolist(),
    ]

    def alone(spec, call):
        (engine := Engine()).use(spec)
        return call(engine)

    engine = Engine()
    for spec, leaves_a_change in zip([*specs, specs[0].but(adapter=None)], (0, 1, 0), strict=True):
        engine.use(spec)
        expected = [alone(spec, call) for call in calls]
        for before in calls[:2]:
            for call, result in zip(calls, expected, strict=True):
                before(engine)
                assert call(engine) == result
        calls[leaves_a_change](engine)


def test_a_merged_model_is_the_same_after_sampling(engine, specs, tmp_path):
    generated(engine)
    engine.merge(tmp_path / "merged")
    saved = load_file(tmp_path / "merged" / "model.safetensors")

    expected = by_peft(specs[0]).merge_and_unload().state_dict()
    assert saved and all(torch.equal(each, expected[name]) for name, each in saved.items())
