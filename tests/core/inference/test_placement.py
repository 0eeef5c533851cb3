"""A model that is too large for one device is scored, asked, merged and checked all the same."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from sft_core.base.frozen import Frozen
from sft_core.evaluation.scoring import Evaluator
from sft_core.evaluation.validation import ReferenceLosses
from sft_core.host import hardware
from sft_core.inference.interface import Sampling
from sft_core.inference.jobs import SCORES, GenerationJob, complete, merged
from sft_core.inference.replicas import ModelJob, Replicas
from sft_core.model import loading
from sft_core.model.spec import ModelSpec, numerics_for, runtime_for
from sft_core.release.export import export, export_check_work
from sft_core.store.home import Home
from sft_core.store.outputs import Work, list_contents, part_of
from tests.support import cuda
from tests.support.engines import ChildInProcess, engines_in_process
from tests.support.models import save_model
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import graded, write_jsonl
from tests.support.tokenizers import tokenizer_for


@contextmanager
def in_process(memory=None):
    """Workers run here, on a CPU of this size. Yields where each model's modules were put."""
    placed, load = [], loading.load_model

    def noting(*arguments, **options):
        model = load(*arguments, **options)
        placed.append(set(getattr(model, "hf_device_map", {"": "cpu"}).values()))
        return model

    with pytest.MonkeyPatch.context() as patch, engines_in_process():
        patch.setattr(loading, "load_model", noting)
        if memory:
            patch.setattr(hardware, "host_memory", lambda: memory)
        yield placed


def everything(home, folder, prepared, model):
    """What validation and publishing ask of a model, in a store that has none of it yet."""
    recipe, holdout, store = prepared.recipe, prepared.tokenize.part("holdout"), Home(folder)
    spec, outputs = ModelSpec.of(home, recipe, model), []
    sampling, prompts = Sampling(max_tokens=4), [[5, 6, 7], [8, 9]]

    def do(work):
        outputs.append(work.do(store))
        return outputs[-1]

    with (evaluator := Evaluator(home, recipe, do)).replicas:
        replicas, scores = evaluator.replicas, evaluator.scores(model, holdout)
        evaluator.scores(model.untrained(), holdout)  # So that the adapter comes off, and on again.
        written = complete(
            replicas, GenerationJob(model=spec, work=folder, sampling=sampling), prompts
        )
        export(exported := folder / "export", model)
        ReferenceLosses.of(spec.numerics, scores, holdout.path).save(exported / "witnesses.json")
        files = list_contents(exported)
        parts = (part_of(exported, files, name) for name in ("model", "witnesses.json"))
        do(export_check_work(replicas, model, spec, *parts))
        whole = merged(replicas, model, spec, do).path
    return SimpleNamespace(
        path=outputs[0].figures["path"],
        base_losses=pd.read_parquet(outputs[1].folder / SCORES).loss.to_numpy(),
        scores=np.column_stack([scores.loss, np.stack(scores.choices)]),
        written=written,
        merged=AutoModelForCausalLM.from_pretrained(whole).state_dict(),
    )


def candidate(home, folder, architecture, rank, quantize=None, targets=None, **config):
    """With random weights in place of trained ones."""
    sizes = {"num_hidden_layers": 6, "hidden_size": 64, "initializer_range": 0.1}
    base = save_model(folder / "base", architecture, tokenizer_for("qwen2_5"), **sizes | config)
    data = write_jsonl(folder / "rows.jsonl", graded(20))
    settings = {"lora": {"rank": rank}, "data": {"holdout": 0.4}}
    settings |= {"model": {"dtype": "float32", "quantize": quantize}}
    prepared = Prepared(home, recipe_of("cot-verify", base, data, **settings), True)

    def save(_settings, output):
        model = AutoModelForCausalLM.from_pretrained(base)
        lora = LoraConfig(r=4, target_modules=targets or "all-linear", init_lora_weights=False)
        only = {"save_embedding_layers": False} if rank else {}
        (get_peft_model(model, lora) if rank else model).save_pretrained(output / "model", **only)
        (output / "groups.npy").touch()
        return {}

    trained = Work("train", str(folder), save, Frozen()).do(home)
    model = prepared.candidate(trained)
    return prepared, model, (base / "model.safetensors").stat().st_size


@pytest.mark.skipif(bool(hardware.gpus()), reason="splits over a CPU's memory and the disk")
@pytest.mark.parametrize(
    ("architecture", "rank", "config", "path"),
    [
        ("qwen2", 4, {}, "tree"),
        pytest.param("llama", 4, {"tie_word_embeddings": True}, "tree", marks=pytest.mark.slow),
        pytest.param("gpt_neox", 4, {}, "tree", marks=pytest.mark.slow),
        ("llama", 4, {"tie_word_embeddings": True, "targets": ["embed_tokens", "lm_head"]}, "tree"),
        ("qwen3_moe", 4, {}, "tree"),  # PEFT's `all-linear` has its experts.
        pytest.param("falcon", 0, {}, "tree", marks=pytest.mark.slow),
        ("lfm2", 0, {"layer_types": ["conv", "full_attention"] * 3}, "plain"),
    ],
)
def test_a_split_model_gives_what_a_whole_one_does(
    home, tmp_path, monkeypatch, architecture, rank, config, path
):
    prepared, model, size = candidate(home, tmp_path, architecture, rank, **config)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    with in_process() as placed:
        whole = everything(home, tmp_path / "whole", prepared, model)
        assert all(each == {"cpu"} for each in placed)
    with in_process(memory=size) as placed:
        split = everything(home, tmp_path / "split", prepared, model)
        assert placed and all(each == {"cpu", "disk"} for each in placed)

    assert (split.path, split.written) == (path, whole.written)
    assert split.scores == pytest.approx(whole.scores, rel=1e-6)
    assert split.base_losses == pytest.approx(whole.base_losses, rel=1e-6)
    torch.testing.assert_close(split.merged, whole.merged)
    assert not list(home.work("").glob("sft-scratch-*")) and not list(elsewhere.iterdir())


@pytest.mark.skipif(bool(hardware.gpus()), reason="splits over a CPU's memory and the disk")
def test_a_qlora_is_validated_quantized_and_merged_where_its_base_does_not_fit(home, tmp_path):
    prepared, model, size = candidate(home, tmp_path, "llama", 4, quantize="4bit")
    with in_process(memory=size) as placed:
        found = everything(home, tmp_path / "small", prepared, model)
    base, adapter = load_file(tmp_path / "base/model.safetensors"), model.folder
    name, lora = "model.layers.5.mlp.up_proj", load_file(adapter / "adapter_model.safetensors")
    down, up = (lora[f"base_model.model.{name}.lora_{each}.weight"] for each in "AB")

    assert placed == [{"cpu"}, {"cpu", "disk"}, {"cpu", "disk"}]
    torch.testing.assert_close(
        found.merged[f"{name}.weight"], base[f"{name}.weight"] + 2 * up @ down
    )


class IdleJob(ModelJob):
    def run(self, engine):
        return None


@pytest.mark.parametrize(
    ("billions", "cards", "quantize", "seen"),
    [
        (7.6, [cuda.RTX_4090] * 2, None, ["0", "1"]),
        (7.6, [cuda.T4] * 4, None, ["0,1", "2,3"]),
        (7.6, [cuda.T4] * 2, "4bit", ["0", "1"]),
        (70, [cuda.H100] * 8, None, ["0,1,2", "3,4,5"]),
        (70, [cuda.A100] * 2, None, ["0,1"]),
    ],
)
def test_each_replica_gets_as_many_gpus_as_it_needs(
    home, tmp_path, monkeypatch, billions, cards, quantize, seen
):
    monkeypatch.setattr(ChildInProcess, "result", lambda child: child)
    (tmp_path / "config.json").write_text(json.dumps({"dtype": "bfloat16"}))
    with (tmp_path / "pytorch_model.bin").open("wb") as sparse:
        sparse.truncate(round(2e9 * billions))
    with cuda.host_with(*cards):
        recipe = recipe_of("cot-verify", tmp_path, "rows.jsonl", model={"quantize": quantize})
        how = {"numerics": numerics_for(recipe), "runtime": runtime_for(home, recipe)}
        spec = ModelSpec(weights=tmp_path, tokenizer=tmp_path, **how)
        with engines_in_process(), Replicas() as replicas:
            started = replicas.run(IdleJob(model=spec, work=tmp_path))
    (tmp_path / "pytorch_model.bin").unlink()
    gpus = seen[0].count(",") + 1

    assert [each.environment["CUDA_VISIBLE_DEVICES"] for each in started] == seen
    sent = [each.arguments[0] for each in started]
    assert [(e.job.replica, e.job.replicas) for e in sent] == [
        (n, len(seen)) for n in range(len(seen))
    ]
    assert all(len(e.device_map.gpus) == gpus if gpus > 1 else not e.device_map for e in sent)
