"""Which jobs share a process and a load, with real processes."""

import threading

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from sft_core.base.frozen import Frozen
from sft_core.evaluation.scoring import Evaluator
from sft_core.host.child import call_in_child
from sft_core.host.devices import reserved, this_host
from sft_core.inference import replicas
from sft_core.model.spec import numerics_for, runtime_for
from sft_core.pipeline.steps.validate import score_and_decide
from sft_core.release.publish import Publisher
from sft_core.store.champions import champions_file, read_champions
from sft_core.store.home import Home
from sft_core.store.outputs import Work
from sft_core.text.token_rows import TokenRows
from tests.support.commands import wait_for
from tests.support.engines import engines_in_process
from tests.support.models import own_losses
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import graded, write_jsonl

# Makes a process write a line in a file for each model that transformers loads in it.
COUNTING = """
import transformers
kind = transformers.AutoModelForCausalLM
load = kind.from_pretrained
def counted(folder, **options):
    print(folder, file=open({file!r}, "a"), flush=True)
    return load(folder, **options)
kind.from_pretrained = counted
"""


@pytest.fixture
def prepare(tmp_path, model_folder):
    def run(**validation):
        settings = {"model": {"dtype": "float32"}, "data": {"holdout": 0.5}}
        settings |= {"validation": validation, "train": {"processes": 1}}
        data = write_jsonl(tmp_path / "rows.jsonl", graded(24))
        recipe = recipe_of("cot-verify", model_folder(), data, **settings)
        return Prepared(Home(tmp_path / "home"), recipe, weights=True)

    return run


def trained(prepared, rank, modules):
    """With a random adapter in place of a trained one."""

    def save(_settings, output):
        model = AutoModelForCausalLM.from_pretrained(prepared.inputs.weights.path)
        lora = LoraConfig(r=rank, target_modules=modules, init_lora_weights=False, lora_dropout=0.5)
        get_peft_model(model, lora).save_pretrained(output / "model")
        (output / "model/README.md").unlink()
        np.save(output / "groups.npy", np.array([], np.uint64))
        return {}

    return Work("train", str(rank), save, Frozen()).do(prepared.home)


def peft_losses(prepared, adapter, ids):
    model = AutoModelForCausalLM.from_pretrained(prepared.inputs.weights.path)
    model = PeftModel.from_pretrained(model, adapter.folder / "model")
    rows = TokenRows(prepared.tokenize.folder / "holdout")
    places = [rows.examples["id"].tolist().index(each) for each in ids]
    with torch.no_grad():
        return [own_losses(model, rows.sequences(at)[0]).sum().item() for at in places]


def test_a_lora_its_champion_and_its_anchor_are_scored_on_three_tables_with_one_load(
    prepare, tmp_path, monkeypatch
):
    plain = prepare()
    home, track = plain.home, plain.resolved.track
    shapes = {2: ["q_proj"], 4: "all-linear", 8: ["v_proj", "up_proj"]}
    anchor, champion, candidate = (trained(plain, *each) for each in shapes.items())
    with engines_in_process():
        for each in (anchor, champion):
            validation, _ = score_and_decide(plain, plain.do, plain.inputs, plain.balance, each)
            forced = validation.but(decision=validation.decision.but(verdict="forced"))
            Publisher(home, track, plain.recipe, plain.do).promote("run", forced)
    first, second = (champions := read_champions(home, track)).history
    champions.but(history=(first, second.but(anchor=first.id))).save(champions_file(home, track))

    starts, loads, real = [], tmp_path / "loads", replicas.Child

    def counting(*arguments, **options):
        starts.append(child := real(*arguments, **options))
        child.send("builtins:exec", COUNTING.format(file=str(loads)), {})
        child.result()
        return child

    monkeypatch.setattr(replicas, "Child", counting)
    sets = {
        name: str(write_jsonl(tmp_path / f"{name}.jsonl", graded(n)))
        for name, n in (("a", 3), ("b", 4))
    }
    prepared = prepare(sets=sets, max_rows=999)  # With another limit, no score is cached.
    before = len(list(home.root.glob("outputs/score/*")))
    _, found = score_and_decide(prepared, prepared.do, prepared.inputs, prepared.balance, candidate)

    assert len(list(home.root.glob("outputs/score/*"))) - before == 3 + 2 + 2 + 1  # Its probes.
    assert (len(starts), loads.read_text().splitlines()) == (1, [str(prepared.inputs.weights.path)])
    assert (
        list(found.held_out.references) == ["champion", "anchor"]
        and "b.accuracy" in found.reference_metrics
    )
    tables = (found.held_out.ours, *found.held_out.references.values())
    for scores, adapter in zip(tables, (candidate, champion, anchor), strict=True):
        expected = peft_losses(prepared, adapter, scores.index)
        assert scores.loss.tolist() == pytest.approx(expected, rel=1e-5)
    assert not list(home.work("").iterdir())

    score_and_decide(prepared, prepared.do, prepared.inputs, prepared.balance, candidate)
    assert len(starts) == 1


def test_a_run_gives_up_its_devices_while_it_waits_for_work_that_may_need_them(prepare):
    """Otherwise each of two runs could hold what the other waits for."""
    prepared, works = prepare(), []
    home, tokens = prepared.home, prepared.tokenize.part("holdout")
    model = prepared.candidate(trained(prepared, 2, ["q_proj"]))
    node = this_host(prepared.recipe.train)

    def other_run(key):
        with home.lock(key), reserved(home, [node.but(processes=len(node.slots))]):
            pass

    def do(work):
        works.append(work)
        if len(works) == 2:
            threading.Thread(target=other_run, args=[work.key], daemon=True).start()
            wait_for(lambda: home.is_locked(work.key))
        return work.do(home)

    def score_both():
        with engines_in_process(), (evaluator := Evaluator(home, prepared.recipe, do)).replicas:
            for each in (model, prepared.base):
                evaluator.scores(each, tokens)

    (thread := threading.Thread(target=score_both, daemon=True)).start()
    thread.join(60)

    assert not thread.is_alive() and all(work.find(home) for work in works) and len(works) == 2


ADAPTING = """
import sys
from sft_core.model.loading import load_model
from sft_core.model.lora import add_adapter

add_adapter(model := load_model(base, numerics, runtime), adapter)
layer = type(model.model.layers[0].self_attn.q_proj).__name__
assert (layer, "bitsandbytes" in sys.modules) == expected
"""


@pytest.mark.parametrize(
    ("quantize", "expected"), [(None, ("Linear", False)), ("4bit", ("Linear4bit", True))]
)
def test_only_a_quantized_models_lora_imports_bitsandbytes(
    home, model_folder, tmp_path, quantize, expected
):
    model = AutoModelForCausalLM.from_pretrained(model_folder())
    get_peft_model(model, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    recipe = recipe_of("cot-verify", model_folder(), "rows.jsonl", model={"quantize": quantize})
    scope = {"base": model_folder(), "adapter": tmp_path, "expected": expected}
    scope |= {"numerics": numerics_for(recipe), "runtime": runtime_for(home, recipe)}

    call_in_child("builtins:exec", ADAPTING, scope)
