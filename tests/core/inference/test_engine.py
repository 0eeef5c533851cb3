"""An engine keeps its model merged or patched from call to call, and no other call can tell."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners import lora
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, PreTrainedModel

from sft_core.inference.engine import Engine
from sft_core.inference.generation import Prompt, Sampling
from sft_core.inference.judge import Case
from sft_core.text.encoding import Encoded, Masked
from sft_core.text.token_rows import TokenRows, TokenWriter
from tests.support.models import own_losses

IDS = list(range(40, 100))
SHORT, LONG = (Case(np.array(IDS[:length], np.int32), [[7], [8]]) for length in (9, 60))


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


def assert_verdicts_are_those_of(model, judge):
    for case, found in zip((SHORT, LONG), judge.log_likelihoods([SHORT, LONG]), strict=True):
        expected = [-own_losses(model, each).item() for each in case.sequences()]
        assert found == pytest.approx(expected, rel=1e-5)


def test_an_adapter_is_merged_once_for_all_batches_and_jobs(engine, specs, monkeypatch):
    merged = calls_of(monkeypatch, lora.Linear, "merge")
    first = generated(engine)
    engine.use(specs[0])

    assert generated(engine) == generated(engine) == first
    assert len(merged) == len(set(merged)) == 2 * 7


def test_a_judge_patches_its_model_once(engine, specs, monkeypatch):
    judge, expected = engine.judge, by_peft(specs[0])
    patched = calls_of(monkeypatch, PreTrainedModel, "set_attn_implementation")
    for _ in range(3):
        assert_verdicts_are_those_of(expected, judge)

    assert not patched


def test_a_judge_takes_each_path_in_turn_for_a_model_whose_chunk_some_rows_outgrow(engine, specs):
    engine.model.config.attention_chunk_size = 56
    judge = engine.judge
    for _ in range(2):
        assert_verdicts_are_those_of(by_peft(specs[0]), judge)


def test_verdicts_samples_and_scores_in_any_order_are_those_of_a_new_engine(specs, tmp_path):
    with TokenWriter(tmp_path / "rows", with_choices=False) as writer:
        writer.add(0, 0, -1, Encoded([Masked(IDS, [(10, 20)])], 10, [], was_cut=False))
    rows = TokenRows(tmp_path / "rows")
    calls = [
        generated,
        lambda engine: engine.judge.log_likelihoods([LONG])[0].tolist(),
        lambda engine: engine.score(rows, [0], None)[0].loss.item(),
        lambda engine: engine.score(rows, [0], None, plain=True)[0].loss.item(),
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
